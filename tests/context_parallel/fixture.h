#pragma once

#include <braid/braid.h>

#include "tests/models/fixture.h"

namespace braid::test {

/// Has data parallelism sum the gradients over `group`.
inline void sum_gradients(const Layers& layers, const Group& group) {
  fully_shard(layers, group, {.reduce = Reduce::Sum});
}

inline at::Tensor summed(const at::Tensor& term, const Group& group) {
  const at::Tensor sum = term.detach().to(at::kDouble).clone();
  group.all_reduce(sum).wait();
  return sum;
}

}  // namespace braid::test
