#pragma once

#include <utility>

namespace braid::detail {

/// While a `Rehearsal` exists, this thread's collectives move no data, so code that communicates can run on one rank
/// alone, to find the shapes of its results. In a gather, every rank seems to give what this rank gives. Any other
/// collective returns zeros, or leaves its tensors as they are if it works in place.
class Rehearsal {
 public:
  Rehearsal() : outer_(std::exchange(active(), true)) {}
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  ~Rehearsal() { active() = outer_; }

  static bool is_active() { return active(); }

 private:
  static bool& active();

  bool outer_;
};

}  // namespace braid::detail
