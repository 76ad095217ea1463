#include <braid/pipeline/split.h>

#include "pipeline/balancing.h"
#include "support/choices.h"

#include <algorithm>
#include <numeric>

namespace braid {
namespace {

Layers finest(const Layers& layers) {
  Layers all;
  for (const Layer& layer : layers) {
    if (layer.parts().empty()) all.push_back(layer);
    all.insert(all.end(), layer.parts().begin(), layer.parts().end());
  }
  return all;
}

// `firsts` counts the `finest` layers. One that has no cut between its parts stays whole.
Stages cut_before(const Layers& layers, const std::vector<std::ptrdiff_t>& firsts) {
  Stages stages;
  std::ptrdiff_t next = 0;
  for (const Layer& layer : layers) {
    const std::ptrdiff_t end = next + std::ssize(finest({layer}));
    const bool whole = std::ranges::none_of(firsts, [&](std::ptrdiff_t first) { return next < first && first < end; });
    for (const Layer& piece : whole ? Layers{layer} : layer.parts()) {
      if (std::ranges::binary_search(firsts, next++)) stages.emplace_back();
      stages.back().push_back(piece);
    }
    next = end;
  }
  return stages;
}

void check_stage_count(std::ptrdiff_t layers, std::ptrdiff_t stages) {
  if (stages >= 1 && stages <= layers) return;
  throw UsageError("cannot cut {} layers into {} stages; the number of stages must be from 1 to {}", layers, stages,
                   layers);
}

}  // namespace

Stages split(const Layers& layers, const std::vector<std::string>& points) {
  std::vector<std::string> names;
  for (const Layer& layer : finest(layers)) names.push_back(layer.name());

  std::vector<std::ptrdiff_t> firsts = {0};
  for (const std::string& point : points) {
    const auto first = std::ranges::find(names, point) - names.begin();
    if (first == std::ssize(names)) {
      const auto whole = std::ranges::find(layers, point.substr(0, point.rfind('.')), &Layer::name);
      if (whole != layers.end() && whole->parts().empty()) {
        throw UsageError(
            "split point '{}' is inside layer '{}', which has no parts; a layer loses its parts when it is "
            "built or transformed, so split first, or cut between whole layers",
            point, whole->name());
      }
      throw UsageError("split point '{}' is not a layer of the model; {}", point, detail::suggest(point, names));
    }
    if (first <= firsts.back()) {
      throw UsageError(
          "split point '{}' must come after '{}', which begins the stage before; list each point once, "
          "in the model's order, and leave out the first layer",
          point, names[firsts.back()]);
    }
    firsts.push_back(first);
  }
  return cut_before(layers, firsts);
}

Stages balance(const Layers& layers, int stages) {
  check_stage_count(std::ssize(finest(layers)), stages);
  std::vector<int> placement(stages);
  std::iota(placement.begin(), placement.end(), 0);
  return balance(layers, placement);
}

Stages balance(const Layers& layers, const std::vector<int>& placement) {
  std::vector<double> costs;
  for (const Layer& layer : finest(layers)) costs.push_back(layer.cost());
  check_stage_count(std::ssize(costs), std::ssize(placement));
  for (const int rank : placement) {
    if (rank < 0 || rank >= std::ssize(placement))
      throw UsageError(
          "a stage is placed on rank {}, but {} stages need ranks from 0 to {}; pass Schedule::placement()", rank,
          placement.size(), placement.size() - 1);
  }
  return cut_before(layers, detail::balanced_cuts(costs, placement));
}

}  // namespace braid
