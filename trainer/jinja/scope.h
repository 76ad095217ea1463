#pragma once

#include "jinja/value.h"

namespace braid::jinja {

/// The variables of a template, of one pass through a loop, or of one call of a macro.
struct Scope : std::enable_shared_from_this<Scope> {
  /// `outer` must outlive the scope.
  explicit Scope(const Scope* outer) : outer(outer) {}

  /// Looks here and then outwards. Null if no scope has the variable.
  const Value* find(const Value& name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer) {
      spend_on_bytes((scope->variables.size() + 1) * (1 + (name.text().size() / kBytesPerStep)));
      for (const auto& [own, value] : scope->variables) {
        if (own.if_text()->view() == name.if_text()->view()) return &value;
      }
    }
    return nullptr;
  }

  const Scope* outer;
  Entries variables;
};

/// The variable `loop`.
class Loop : public Object {
 public:
  /// `items` is a sequence.
  explicit Loop(Value items) : items_(std::move(items)) {}

  Value attribute(const Value& name) override;
  int depth() const override { return items_.depth() + 1; }

  size_t index = 0;

 private:
  Value items_;
};

}  // namespace braid::jinja
