#pragma once

// The syntax tree of a template.

#include "jinja/operators.h"

namespace braid::jinja {

struct Expression {
  enum class Kind : uint8_t {
    Constant,   ///< `value`.
    Variable,   ///< `value` is its name.
    List,       ///< Of the operands.
    Tuple,      ///< Of the operands.
    Dict,       ///< The operands are keys and values in turn.
    Attribute,  ///< `value` is its name, and the operand has it.
    Item,       ///< operands[0][operands[1]].
    Slice,      ///< Of operands[0], with a start, a stop and a step.
    Call,       ///< Of operands[0]. The other operands are the arguments, of which the last have `names`.
    Filter,     ///< `value` is its name. The operands are as for a call.
    Test,       ///< `value` is its name. The operands are as for a call.
    Not,
    Negate,
    And,
    Or,
    Arithmetic,  ///< `operators` between the operands, from left to right.
    Comparison,  ///< `operators` between the operands, as in `a < b < c`.
    Condition,   ///< operands[1] if operands[0] else operands[2].
    Captured,    ///< The text of the block to which a filter applies.
  };

  Kind kind = Kind::Constant;
  int line = 0;
  int height = 1;
  Value value;
  std::vector<Expression> operands;
  std::vector<Value> names;  ///< None stands for `**`.
  std::vector<BinaryOperator> operators;
};

struct Statement {
  enum class Kind : uint8_t {
    Output,  ///< Prints expressions[0].
    If,      ///< A block for each expression, and perhaps one more for `else`.
    For,     ///< The expressions are the target, the items and perhaps a condition. The blocks are the body and `else`.
    Set,     ///< The expressions are the target and its value.
    SetBlock,  ///< The same, where the value is made from the `Captured` text of the block.
    Filter,    ///< Prints expressions[0], which is made from the `Captured` text of the block.
    Macro,     ///< The expressions are its name, and then each parameter and its default in turn.
    Scope,     ///< `with` or `generation`. The expressions are targets and values in turn.
    Break,
    Continue,
  };

  Kind kind = Kind::Output;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<std::vector<Statement>> blocks;
};

using Block = std::vector<Statement>;

/// Throws a UsageError that begins with the line.
Block parse(std::string_view source);

}  // namespace braid::jinja
