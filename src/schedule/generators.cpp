#include <braid/error.h>
#include <braid/schedule/generators.h>

#include "schedule/families.h"
#include "support/choices.h"

#include <array>
#include <cstdint>

namespace braid::schedule {
namespace {

struct Generator {
  std::string_view name;
  int stages_per_rank;
  bool any_stages_per_rank;
  Schedule (*make)(const Shape&);
};

constexpr std::array kGenerators = {
    Generator{"GPipe", 1, false, detail::all_forwards_first},
    Generator{"1F1B", 1, false, detail::one_forward_one_backward},
    Generator{"ZB-H1", 1, false, detail::deferred_weights},
    Generator{"LoopedBFS", 2, true, detail::all_forwards_first},
    Generator{"Interleaved1F1B", 2, true, detail::one_forward_one_backward},
    Generator{"InterleavedZeroBubble", 2, true, detail::deferred_weights},
    Generator{"ZBVZeroBubble", 2, false, detail::zero_bubble_v},
    Generator{"DualPipeV", 2, false, detail::dual_pipe_v},
    Generator{"V-Half", 2, false, detail::v_half},
};

}  // namespace

std::vector<std::string> names() {
  std::vector<std::string> all;
  all.reserve(kGenerators.size());
  for (const Generator& generator : kGenerators) all.emplace_back(generator.name);
  return all;
}

Schedule generate(std::string_view name, Shape shape) {
  const Generator& generator = kGenerators.at(braid::detail::choose("schedule", name, names()));
  if (shape.stages_per_rank == 0) shape.stages_per_rank = generator.stages_per_rank;
  if (shape.ranks < 1 || shape.microbatches < 1 || shape.stages_per_rank < 1) {
    throw UsageError("{} needs at least 1 rank, 1 microbatch and 1 stage a rank, but got {}, {} and {}", generator.name,
                     shape.ranks, shape.microbatches, shape.stages_per_rank);
  }
  if (!generator.any_stages_per_rank && shape.stages_per_rank != generator.stages_per_rank) {
    throw UsageError(
        "{} needs stages_per_rank = {}, not {}; LoopedBFS, Interleaved1F1B and InterleavedZeroBubble take any number",
        generator.name, generator.stages_per_rank, shape.stages_per_rank);
  }
  const int64_t stages = int64_t{shape.ranks} * shape.stages_per_rank;
  if (stages > kMaxStages || stages * shape.microbatches > kMaxStageMicrobatches) {
    throw UsageError("{} stages with {} microbatches are beyond the limits of {} stages, and {} for their product",
                     stages, shape.microbatches, kMaxStages, kMaxStageMicrobatches);
  }
  return generator.make(shape);
}

}  // namespace braid::schedule
