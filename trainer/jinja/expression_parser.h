#pragma once

#include "jinja/lexer.h"
#include "jinja/syntax.h"

namespace braid::jinja {

/// Reads tokens in order, and parses Jinja's expressions by recursive descent. Errors begin with the line.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  /// Whether a token is the name or the symbol `text`.
  bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void fail(std::string_view problem) const;

  Expression expression();
  /// One expression, or several with commas between them. `if` ends it unless it may be a `conditional` one.
  Expression tuple(bool conditional = true);
  Expression variable();
  Expression constant(Value value) const;
  /// The filter whose name comes next, applied to `input`.
  Expression filter(Expression input);

  template <typename... Operands>
  Expression node(Expression::Kind kind, Operands... operands) const {
    Expression made{kind, peek().line};
    (attach(made, std::move(operands)), ...);
    return made;
  }
  void attach(Expression& parent, Expression operand) const;

  /// Bounds the recursion of the parser while it exists.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

 private:
  [[noreturn]] void fail_expecting(std::string_view description) const;
  Expression logical(bool is_or);
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t level);
  Expression unary(bool takes_filters);
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closing);
  Expression postfix(Expression operand);
  Expression subscript(Expression operand);
  Expression test(Expression input);
  Expression with_arguments(Expression call);

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace braid::jinja
