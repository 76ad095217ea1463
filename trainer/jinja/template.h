#pragma once

// The subset of Jinja that chat templates use, as transformers configures it. A template is untrusted: it can reach
// nothing but its variables, and its size, nesting, time, memory and output are bounded.

#include "jinja/value.h"

#include <ctime>

namespace braid::jinja {

struct Statement;

/// One thread at a time may use a template and its copies.
class Template {
 public:
  /// Throws a UsageError that begins with the line of the mistake, or of a statement that braid does not have.
  explicit Template(std::string_view source);

  /// The keys of `variables` are strings. `now` is the time that `strftime_now` gives. The limits grow in proportion to
  /// the size of the variables. Throws a UsageError that begins with the line.
  Text render(const Entries& variables, const std::tm& now = {}) const;

 private:
  std::shared_ptr<const std::vector<Statement>> statements_;
};

}  // namespace braid::jinja
