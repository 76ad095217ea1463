#include "jinja/expression_parser.h"

#include <braid/error.h>

#include <algorithm>
#include <charconv>

namespace braid::jinja {
namespace {

using Form = Expression::Kind;

constexpr int kDeepestSyntax = 100;

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > kDeepestSyntax)
    parser.fail(fmt::format("the template is nested more than {} levels deep", kDeepestSyntax));
}

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Symbol) && token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!sees(text)) return false;
  ++at_;
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) fail_expecting(description);
  return tokens_[at_++];
}

void ExpressionParser::fail(std::string_view problem) const { throw UsageError("line {}: {}", peek().line, problem); }

void ExpressionParser::fail_expecting(std::string_view description) const {
  if (peek().kind == Token::Kind::End) fail(fmt::format("expected {}, but the template ends", description));
  fail(fmt::format("expected {}, but found '{:.40}'", description, peek().text));
}

void ExpressionParser::attach(Expression& parent, Expression operand) const {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kDeepestSyntax) fail(fmt::format("an expression is more than {} levels deep", kDeepestSyntax));
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::constant(Value value) const { return {Form::Constant, peek().line, 1, std::move(value)}; }

Expression ExpressionParser::variable() {
  const Token& name = expect(Token::Kind::Name, "a name");
  return {Form::Variable, name.line, 1, string_value(name.text)};
}

Expression ExpressionParser::tuple(bool conditional) {
  const auto item = [&] { return conditional ? expression() : logical(/*is_or=*/true); };
  Expression first = item();
  if (!sees(",")) return first;
  Expression all = node(Form::Tuple, std::move(first));
  while (accept(",") && !sees(")") && peek().kind != Token::Kind::EndTag) attach(all, item());
  return all;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression result = logical(/*is_or=*/true);
  while (accept("if")) {
    Expression condition = logical(/*is_or=*/true);
    Expression otherwise = accept("else") ? expression() : constant({});
    result = node(Form::Condition, std::move(condition), std::move(result), std::move(otherwise));
  }
  return result;
}

Expression ExpressionParser::logical(bool is_or) {
  const auto operand = [&] { return is_or ? logical(/*is_or=*/false) : negation(); };
  const std::string_view word = is_or ? "or" : "and";
  Expression first = operand();
  if (!sees(word)) return first;
  Expression all = node(is_or ? Form::Or : Form::And, std::move(first));
  while (accept(word)) attach(all, operand());
  return all;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return node(Form::Not, negation());
}

Expression ExpressionParser::comparison() {
  constexpr std::array kSymbols = {"==", "!=", "<", "<=", ">", ">=", "in"};
  Expression all = node(Form::Comparison, arithmetic(0));
  for (;;) {
    const bool is_not_in = sees("not") && sees("in", 1);
    if (!is_not_in && std::ranges::none_of(kSymbols, [&](const char* symbol) { return sees(symbol); })) break;
    all.operators.push_back(find_operator(is_not_in ? "not in" : peek().text));
    at_ += is_not_in ? 2 : 1;
    attach(all, arithmetic(0));
  }
  return std::move(all.operators.empty() ? all.operands.front() : all);
}

Expression ExpressionParser::arithmetic(size_t level) {
  static const std::vector<std::vector<std::string_view>> kLevels = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == kLevels.size()) return unary(/*takes_filters=*/true);
  Expression all = node(Form::Arithmetic, arithmetic(level + 1));
  while (std::ranges::any_of(kLevels[level], [&](std::string_view symbol) { return sees(symbol); })) {
    all.operators.push_back(find_operator(tokens_[at_++].text));
    attach(all, arithmetic(level + 1));
  }
  return std::move(all.operators.empty() ? all.operands.front() : all);
}

Expression ExpressionParser::unary(bool takes_filters) {
  Expression result;
  if (const bool is_plus = sees("+"); accept("+") || accept("-")) {
    const Nesting nesting(*this);
    result = node(Form::Negate, unary(/*takes_filters=*/false));
    if (is_plus) result = node(Form::Negate, std::move(result));
  } else {
    result = postfix(primary());
  }
  while (takes_filters) {
    if (accept("|")) {
      result = filter(std::move(result));
    } else if (accept("is")) {
      result = test(std::move(result));
    } else {
      break;
    }
  }
  return result;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(None());
  if (peek().kind == Token::Kind::Name) return variable();
  if (peek().kind == Token::Kind::Number) return number();
  if (accept("[")) return collection(Form::List, "]");
  if (accept("{")) return collection(Form::Dict, "}");
  if (accept("(")) {
    Expression inner = sees(")") ? node(Form::Tuple) : tuple();
    expect(")");
    return inner;
  }
  Text text(expect(Token::Kind::String, "an expression").text);
  while (peek().kind == Token::Kind::String) text += tokens_[at_++].text;
  return constant(std::move(text));
}

Expression ExpressionParser::number() {
  std::string digits = peek().text;
  std::erase(digits, '_');
  const auto read = [&](auto number) {
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc())
      fail(fmt::format("the number {:.40} is out of range", digits));
    ++at_;
    return constant(number);
  };
  return digits.find_first_of(".eE") == std::string::npos ? read(int64_t{}) : read(double{});
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view closing) {
  Expression all = node(kind);
  while (!sees(closing)) {
    attach(all, expression());
    if (kind == Form::Dict) {
      expect(":");
      attach(all, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return all;
}

Expression ExpressionParser::postfix(Expression operand) {
  for (;;) {
    if (accept("[")) {
      operand = subscript(std::move(operand));
      expect("]");
    } else if (sees("(")) {
      operand = with_arguments(node(Form::Call, std::move(operand)));
    } else if (!accept(".")) {
      return operand;
    } else if (peek().kind == Token::Kind::Number) {
      operand = node(Form::Item, std::move(operand), number());
    } else {
      operand = node(Form::Attribute, std::move(operand));
      operand.value = variable().value;
    }
  }
}

Expression ExpressionParser::subscript(Expression operand) {
  const auto bound = [&] { return sees(":") || sees("]") ? constant(None()) : expression(); };
  Expression start = sees(":") ? bound() : expression();
  if (!accept(":")) return node(Form::Item, std::move(operand), std::move(start));
  Expression stop = bound();
  Expression step = accept(":") ? bound() : constant(None());
  return node(Form::Slice, std::move(operand), std::move(start), std::move(stop), std::move(step));
}

Expression ExpressionParser::filter(Expression input) {
  Expression call = node(Form::Filter, std::move(input));
  call.value = variable().value;
  if (!sees("(")) return call;
  return with_arguments(std::move(call));
}

Expression ExpressionParser::test(Expression input) {
  const bool is_negated = accept("not");
  Expression call = node(Form::Test, std::move(input));
  call.value = variable().value;
  const Token::Kind next = peek().kind;
  const bool has_operand = next == Token::Kind::Name || next == Token::Kind::String || next == Token::Kind::Number;
  if (sees("(")) {
    call = with_arguments(std::move(call));
  } else if ((has_operand && !sees("else") && !sees("or") && !sees("and")) || sees("[") || sees("{")) {
    attach(call, postfix(primary()));
  }
  if (!is_negated) return call;
  return node(Form::Not, std::move(call));
}

Expression ExpressionParser::with_arguments(Expression call) {
  expect("(");
  while (!sees(")")) {
    if (sees("*")) fail("'*' before an argument is not supported");
    if (accept("**")) {
      call.names.emplace_back(None());
    } else if (peek().kind == Token::Kind::Name && sees("=", 1)) {
      call.names.push_back(variable().value);
      expect("=");
    } else if (!call.names.empty()) {
      fail("a positional argument follows a named one");
    }
    attach(call, expression());
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

}  // namespace braid::jinja
