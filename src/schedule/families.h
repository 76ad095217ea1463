#pragma once

#include <braid/schedule/generators.h>
#include <braid/schedule/schedule.h>

/// The generators behind the names. Each takes a shape that `generate` has completed and checked.
namespace braid::schedule::detail {

// Looped: with p ranks, stage s is on rank s mod p.
Schedule all_forwards_first(const Shape& shape);
Schedule one_forward_one_backward(const Shape& shape);
Schedule deferred_weights(const Shape& shape);

// V-shaped: a microbatch goes down the ranks and comes back up, so rank r holds stages r and 2p - 1 - r.
Schedule zero_bubble_v(const Shape& shape);
Schedule dual_pipe_v(const Shape& shape);
Schedule v_half(const Shape& shape);

}  // namespace braid::schedule::detail
