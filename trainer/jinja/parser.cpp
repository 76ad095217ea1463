// Parses the statements of a template.

#include <braid/error.h>

#include "jinja/expression_parser.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <utility>

namespace braid::jinja {
namespace {

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(tokenize(source)) {}

  /// Parses up to the name of the first statement that is among `ends`, or to the template's end if there are none.
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Nesting nesting(in_);
    Block statements;
    while (in_.peek().kind != Token::Kind::End) {
      const Token& token = in_.expect(in_.peek().kind, "");
      if (token.kind == Token::Kind::BeginStatement &&
          std::ranges::any_of(ends, [&](std::string_view end) { return in_.sees(end); })) {
        return statements;
      }
      Statement& statement = statements.emplace_back(Statement{Kind::Output, token.line});
      if (token.kind == Token::Kind::Data) {
        statement.expressions.push_back(in_.constant(string_value(token.text)));
        continue;
      }
      token.kind == Token::Kind::BeginOutput ? statement.expressions.push_back(in_.tuple()) : read(statement, ends);
      end_tag();
    }
    if (ends.size() > 0) in_.fail(fmt::format("the template ends before '{}'", *std::rbegin(ends)));
    return statements;
  }

 private:
  using Kind = Statement::Kind;

  void end_tag() { in_.expect(Token::Kind::EndTag, "the end of the tag"); }

  void read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    end_tag();
    statement.blocks.push_back(block(ends));
  }

  /// Reads a body that `break` and `continue` cannot leave, and the name that ends it.
  void read_closed_body(Statement& statement, std::string_view end) {
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    read_body(statement, {end});
    is_in_loop_ = was_in_loop;
    in_.expect(end);
  }

  void read(Statement& statement, std::initializer_list<std::string_view> ends) {
    const std::string& name = in_.expect(Token::Kind::Name, "a statement").text;
    if (name == "if") return read_if(statement);
    if (name == "for") return read_for(statement);
    if (name == "set") return read_set(statement);
    if (name == "macro") return read_macro(statement);
    if (name == "with") return read_with(statement);
    if (name == "generation") {
      statement.kind = Kind::Scope;
      read_closed_body(statement, "endgeneration");
    } else if (name == "filter") {
      statement.kind = Kind::Filter;
      statement.expressions.push_back(with_filters(in_.filter(in_.node(Expression::Kind::Captured))));
      read_closed_body(statement, "endfilter");
    } else if (name == "break" || name == "continue") {
      if (!is_in_loop_) in_.fail(fmt::format("'{}' is outside a loop", name));
      statement.kind = name == "break" ? Kind::Break : Kind::Continue;
    } else if (name.starts_with("end") || name == "else" || name == "elif") {
      if (ends.size() == 0) in_.fail(fmt::format("'{:.40}' ends no statement", name));
      in_.fail(fmt::format("expected '{}', but found '{:.40}'", fmt::join(std::span(ends), "' or '"), name));
    } else {
      in_.fail(fmt::format("the statement '{:.40}' is not supported", name));
    }
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::If;
    do {
      statement.expressions.push_back(in_.tuple(/*conditional=*/false));
      read_body(statement, {"elif", "else", "endif"});
    } while (in_.accept("elif"));
    if (in_.accept("else")) read_body(statement, {"endif"});
    in_.expect("endif");
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::For;
    statement.expressions.push_back(target());
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(/*conditional=*/false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    if (in_.sees("recursive")) in_.fail("a recursive loop is not supported");
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    read_body(statement, {"else", "endfor"});
    is_in_loop_ = was_in_loop;
    if (in_.accept("else")) read_body(statement, {"endfor"});
    in_.expect("endfor");
  }

  void read_set(Statement& statement) {
    statement.expressions.push_back(target());
    statement.kind = in_.accept("=") ? Kind::Set : Kind::SetBlock;
    if (statement.kind == Kind::Set) return statement.expressions.push_back(in_.tuple());
    statement.expressions.push_back(with_filters(in_.node(Expression::Kind::Captured)));
    read_closed_body(statement, "endset");
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::Macro;
    statement.expressions.push_back(in_.variable());
    in_.expect("(");
    while (!in_.sees(")")) {
      Expression parameter = in_.variable();
      Expression otherwise = in_.accept("=") ? in_.expression() : in_.constant(parameter.value.as_missing_key());
      statement.expressions.push_back(std::move(parameter));
      statement.expressions.push_back(std::move(otherwise));
      if (!in_.accept(",")) break;
    }
    in_.expect(")");
    read_closed_body(statement, "endmacro");
  }

  void read_with(Statement& statement) {
    statement.kind = Kind::Scope;
    while (in_.peek().kind != Token::Kind::EndTag) {
      statement.expressions.push_back(target());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
      if (!in_.accept(",")) break;
    }
    read_body(statement, {"endwith"});
    in_.expect("endwith");
  }

  Expression with_filters(Expression input) {
    while (in_.accept("|")) input = in_.filter(std::move(input));
    return input;
  }

  /// What can be assigned to: a name, an attribute of a namespace, or a tuple of those.
  Expression target() {
    const ExpressionParser::Nesting nesting(in_);
    Expression first = single_target();
    if (!in_.sees(",")) return first;
    Expression all = in_.node(Expression::Kind::Tuple, std::move(first));
    while (in_.accept(",") && !in_.sees("in") && !in_.sees(")")) in_.attach(all, single_target());
    return all;
  }

  Expression single_target() {
    if (in_.accept("(")) {
      Expression inner = target();
      in_.expect(")");
      return inner;
    }
    Expression name = in_.variable();
    if (!in_.accept(".")) return name;
    Expression attribute = in_.node(Expression::Kind::Attribute, std::move(name));
    attribute.value = in_.variable().value;
    return attribute;
  }

  ExpressionParser in_;
  bool is_in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return StatementParser(source).block({}); }

}  // namespace braid::jinja
