#pragma once

#include "autograd/backward_end.h"
#include "data_parallel/sharded_layer.h"

#include <memory>
#include <vector>

namespace braid::detail {

/// What the sharded layers of a rank have in common, however many calls of `fully_shard` made them: the reductions in
/// flight, and the end of backward, which also concerns the layers that took no part in it.
class FsdpContext {
 public:
  static std::shared_ptr<FsdpContext> of_this_thread();

  void add(const ShardedLayer::Ptr& layer);
  /// Those that are alive, oldest first.
  std::vector<ShardedLayer::Ptr> layers() const;

  /// The part of `axes` that holds this rank's part of a parameter that is `cut_over` a token axis. The first call for
  /// each combination is collective.
  DataAxes holders(const DataAxes& axes, const Group& cut_over);

  /// The units of one layer, and how far to take their gradients.
  using Reductions = std::vector<std::pair<std::shared_ptr<Unit>, Accumulation>>;
  /// Starts the reductions, once each in flight has moved on by one collective, unless their units are light. Without
  /// `overlap`, finishes them.
  void reduce(Reductions reductions, bool overlap);
  /// Finishes the reductions in flight.
  void wait_for_reductions();

  void expect_end_of_backward();
  /// Clears away what a backward that threw has left, if one did.
  void recover();

 private:
  struct Holders {
    Group group;
    Group cut_over;
    Group holders;
  };

  void advance();
  void abandon();
  void end_of_backward(bool intact);

  std::vector<std::weak_ptr<ShardedLayer>> layers_;
  std::vector<Holders> holders_;
  ShardedLayer::Units in_flight_;
  ShardedLayer::Units unchecked_;  // Those that have begun a reduction since `wait_for_reductions`.
  BackwardEnd end_{[this](bool intact) { end_of_backward(intact); }};
};

}  // namespace braid::detail
