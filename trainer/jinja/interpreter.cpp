#include "jinja/interpreter.h"

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/print.h"
#include "jinja/scope.h"

#include <algorithm>

namespace braid::jinja {
namespace {

/// How many blocks and expressions may be in progress at once. Only macros that call each other come near it.
constexpr int kDeepestRecursion = 500;

enum class Flow : uint8_t { Next, Break, Continue };

class Interpreter {
 public:
  Interpreter(const std::tm& now, size_t longest_output) : globals_{now}, longest_output_(longest_output) {}

  Flow run(const Block& statements, Scope& scope, Text& out) {
    const Level level(*this);
    for (const Statement& statement : statements) {
      line = statement.line;
      const Flow flow = run(statement, scope, out);
      if (out.size() > longest_output_)
        throw LimitError("the template writes more than {} bytes, which is the limit for this input", longest_output_);
      if (flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  int line = 1;

 private:
  struct Level {
    explicit Level(Interpreter& interpreter) : depth(interpreter.depth_) {
      spend();
      if (++depth > kDeepestRecursion) throw UsageError("macros call each other too deeply");
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth; }

    int& depth;
  };

  /// A macro does not own the scope that defines it, because that scope owns the macro.
  class Macro : public Object {
   public:
    Macro(Interpreter& interpreter, const Statement& definition, Scope& scope)
        : interpreter_(interpreter), definition_(definition), scope_(scope.weak_from_this()) {}

    Value call(Arguments& arguments) override {
      const std::shared_ptr<Scope> outer = scope_.lock();
      if (!outer) throw UsageError("calling a macro outside the block that defines it is not supported");
      return interpreter_.call_macro(definition_, *outer, arguments);
    }

   private:
    Interpreter& interpreter_;
    const Statement& definition_;
    std::weak_ptr<Scope> scope_;
  };

  Flow run(const Statement& statement, Scope& scope, Text& out) {
    using enum Statement::Kind;
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case Output:
        print(evaluate(expressions[0], scope), out);
        break;
      case If: {
        size_t branch = 0;
        while (branch < expressions.size() && !evaluate(expressions[branch], scope).is_true()) ++branch;
        return branch < statement.blocks.size() ? run(statement.blocks[branch], scope, out) : Flow::Next;
      }
      case For:
        return run_loop(statement, scope, out);
      case Set:
        assign(expressions[0], evaluate(expressions[1], scope), scope);
        break;
      case SetBlock:
        assign(expressions[0], capture(statement, scope), scope);
        break;
      case Filter:
        print(capture(statement, scope), out);
        break;
      case Macro:
        assign(expressions[0], {make_counted<Interpreter::Macro>(*this, statement, scope)}, scope);
        break;
      case Scope: {
        const auto inner = make_counted<jinja::Scope>(&scope);
        for (size_t at = 0; at < expressions.size(); at += 2)
          assign(expressions[at], evaluate(expressions[at + 1], scope), *inner);
        return run(statement.blocks[0], *inner, out);
      }
      case Break:
        return Flow::Break;
      case Continue:
        return Flow::Continue;
    }
    return Flow::Next;
  }

  Flow run_loop(const Statement& statement, Scope& scope, Text& out) {
    const Expression& target = statement.expressions[0];
    const auto inner = make_counted<Scope>(&scope);
    Value items = iterated(evaluate(statement.expressions[1], scope));
    if (statement.expressions.size() > 2) {
      Values kept;
      for (const Value& item : items.if_sequence()->items) {
        assign(target, item, *inner);
        if (evaluate(statement.expressions[2], *inner).is_true()) kept.push_back(item);
      }
      items = std::move(kept);
    }
    const auto loop = make_counted<Loop>(items);
    // Jinja runs `else` unless some pass has reached the end of the body.
    bool has_passed = false;
    for (size_t index = 0; index < items.if_sequence()->items.size(); ++index) {
      loop->index = index;
      inner->variables.clear();
      assign(target, items.if_sequence()->items[index], *inner);
      inner->variables.emplace_back(loop_name_, Value(loop));
      const Flow flow = run(statement.blocks[0], *inner, out);
      if (flow == Flow::Break) break;
      has_passed |= flow == Flow::Next;
    }
    inner->variables.clear();
    return !has_passed && statement.blocks.size() > 1 ? run(statement.blocks[1], *inner, out) : Flow::Next;
  }

  /// Runs the statement's block, and gives its text to the statement's last expression.
  Value capture(const Statement& statement, Scope& scope) {
    const auto inner = make_counted<Scope>(&scope);
    Text text;
    run(statement.blocks[0], *inner, text);
    captured_ = std::move(text);
    return evaluate(statement.expressions.back(), *inner);
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::Variable) return set_entry(scope.variables, target.value, value);
    if (target.kind == Expression::Kind::Attribute) {
      const Value owner = evaluate(target.operands[0], scope);
      if (owner.if_namespace() == nullptr) owner.refuse("a namespace to assign to");
      return set_entry(owner.if_namespace()->entries, target.value, value);
    }
    const Values items = items_of(value);
    if (items.size() != target.operands.size())
      throw UsageError("expected {} values to unpack, but got {}", target.operands.size(), items.size());
    for (size_t at = 0; at < items.size(); ++at) assign(target.operands[at], items[at], scope);
  }

  Value call_macro(const Statement& definition, const Scope& outer, const Arguments& arguments) {
    const std::vector<Expression>& header = definition.expressions;
    const auto scope = make_counted<Scope>(&outer);
    size_t used = 0;
    for (size_t index = 0; index < header.size() / 2; ++index) {
      const Expression& parameter = header[1 + (2 * index)];
      const Value* given = index < arguments.positional.size() ? &arguments.positional[index]
                                                               : find_entry(arguments.named, parameter.value);
      used += given != nullptr ? 1 : 0;
      assign(parameter, given != nullptr ? *given : evaluate(header[2 + (2 * index)], *scope), *scope);
    }
    if (used < arguments.positional.size() + arguments.named.size())
      throw UsageError("the macro '{}' has no parameter for one of its arguments", header[0].value.text().view());
    Text out;
    run(definition.blocks[0], *scope, out);
    return out;
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Level level(*this);
    using enum Expression::Kind;
    const std::vector<Expression>& operands = expression.operands;
    const auto operand = [&](size_t index) { return evaluate(operands[index], scope); };
    line = expression.line;
    switch (expression.kind) {
      case Constant:
        return expression.value;
      case Captured:
        return captured_;
      case Variable: {
        const Value* value = scope.find(expression.value);
        return value != nullptr ? *value : find_global(expression.value, globals_);
      }
      case Attribute:
        return get_attribute(operand(0), expression.value);
      case Not:
        return !operand(0).is_true();
      case Negate:
        return negate(operand(0));
      case Condition:
        return operand(operand(0).is_true() ? 1 : 2);
      case And:
      case Or:
        for (size_t index = 0;; ++index) {
          Value value = operand(index);
          if (index + 1 == operands.size() || value.is_true() == (expression.kind == Or)) return value;
        }
      case Arithmetic:
      case Comparison:
        return evaluate_operators(expression, scope);
      case Call:
      case Filter:
      case Test:
        return evaluate_call(expression, scope);
      default:
        return evaluate_compound(expression, scope);
    }
  }

  Value evaluate_operators(const Expression& expression, const Scope& scope) {
    const bool compares = expression.kind == Expression::Kind::Comparison;
    Value left = evaluate(expression.operands[0], scope);
    for (size_t index = 0; index < expression.operators.size(); ++index) {
      Value right = evaluate(expression.operands[index + 1], scope);
      Value result = expression.operators[index](left, right);
      if (compares && !result.is_true()) return false;
      left = std::move(compares ? right : result);
    }
    return compares ? Value(true) : left;
  }

  Value evaluate_call(const Expression& call, const Scope& scope) {
    const Value subject = evaluate(call.operands[0], scope);
    Arguments arguments;
    const size_t first_named = call.operands.size() - call.names.size();
    for (size_t index = 1; index < call.operands.size(); ++index) {
      Value value = evaluate(call.operands[index], scope);
      if (index < first_named) {
        arguments.positional.push_back(std::move(value));
      } else if (const Value& name = call.names[index - first_named]; !name.is_none()) {
        arguments.named.emplace_back(name, std::move(value));
      } else {
        for (const auto& [key, item] : value.mapping().entries) arguments.named.emplace_back(key.text(), item);
      }
    }
    line = call.line;
    if (call.kind == Expression::Kind::Filter) return apply_filter(call.value.text().view(), subject, arguments);
    if (call.kind == Expression::Kind::Test) return apply_test(call.value.text().view(), subject, arguments);
    if (subject.if_object() == nullptr) subject.refuse("a function or a macro");
    return subject.if_object()->call(arguments);
  }

  Value evaluate_compound(const Expression& expression, const Scope& scope) {
    using enum Expression::Kind;
    Values values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
    if (expression.kind == Item) return get_item(values[0], values[1]);
    if (expression.kind == Slice) return get_slice(values[0], values[1], values[2], values[3]);
    if (expression.kind != Dict)
      return {std::move(values), expression.kind == Tuple ? SequenceKind::Tuple : SequenceKind::List};
    Entries entries;
    for (size_t at = 0; at < values.size(); at += 2) set_entry(entries, values[at], values[at + 1]);
    return entries;
  }

  Globals globals_;
  size_t longest_output_;
  Value loop_name_ = string_value("loop");
  Value captured_;
  int depth_ = 0;
};

}  // namespace

Text interpret(const Block& statements, const Entries& variables, const std::tm& now, size_t longest_output) {
  Interpreter interpreter(now, longest_output);
  try {
    const auto scope = make_counted<Scope>(nullptr);
    scope->variables = variables;
    Text out;
    interpreter.run(statements, *scope, out);
    return out;
  } catch (const LimitError& error) {
    throw LimitError("line {}: {}", interpreter.line, error.what());
  } catch (const UsageError& error) {
    throw UsageError("line {}: {}", interpreter.line, error.what());
  }
}

}  // namespace braid::jinja
