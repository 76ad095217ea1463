#pragma once

// What a template can call: filters, tests, methods and global functions. None of them reads a file or the clock.

#include "jinja/value.h"

#include <ctime>
#include <list>

namespace braid::jinja {

/// The arguments of a call.
class Arguments {
 public:
  Values positional;
  Entries named;

  /// Gives the parameters their names. Throws a UsageError for an argument that none of them takes.
  Arguments& bind(std::initializer_list<std::string_view> names);
  /// After `bind`: the argument of the parameter at `index`. The first throws a UsageError if there is none.
  const Value& required(size_t index) const;
  Value optional(size_t index, Value otherwise = None()) const;

 private:
  const Value* find(size_t index) const;

  std::vector<std::string_view> names_;
};

/// Each throws a UsageError that names a filter or test that braid does not have.
Value apply_filter(std::string_view name, const Value& value, Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, Arguments& arguments);

/// The method `name` of a string, dict or list, bound to `receiver`. A method that would change its receiver is
/// undefined, as in Jinja's immutable sandbox.
std::optional<Value> find_method(const Value& receiver, const Value& name);

/// What the global functions of one rendering share.
struct Globals {
  std::tm now{};
  std::list<Namespace, Counted<Namespace>> namespaces;
};

/// The function `name`, such as `range` or `raise_exception`, or else an undefined value.
Value find_global(const Value& name, Globals& globals);

/// The (key, value) tuples of a dict.
Values pairs_of(const Mapping& mapping);

}  // namespace braid::jinja
