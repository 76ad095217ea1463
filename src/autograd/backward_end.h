#pragma once

#include <functional>
#include <memory>

namespace braid::detail {

/// Calls a function at the end of the outermost backward, although that may be noticed only from an engine run that is
/// nested in one of its nodes, as recomputation's is. What the function throws comes out of `backward()`.
class BackwardEnd {
 public:
  /// `intact` is false if an earlier backward threw and was not noticed by `abandoned`, so that the two have mingled.
  explicit BackwardEnd(std::function<void(bool intact)> callback);

  /// Asks for one call at the end of the backward that is running, however often it is asked.
  void request();

  /// Whether a backward that asked for a call has thrown instead. True once for each.
  bool abandoned();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace braid::detail
