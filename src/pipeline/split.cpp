#include <braid/pipeline/split.h>

#include "support/choices.h"

#include <algorithm>
#include <limits>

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

// Dynamic programming over (stages, layers) prefixes, twice: first for the least possible cost of the costliest stage,
// then, among the cuts that keep to it, for the least sum of squared costs, which evens out the other stages.
Stages balance(const Layers& layers, int stages) {
  const Layers pieces = finest(layers);
  const auto count = std::ssize(pieces);
  if (stages < 1 || stages > count) {
    throw UsageError("cannot cut {} layers into {} stages; the number of stages must be from 1 to {}", count, stages,
                     count);
  }
  std::vector<double> before = {0};
  for (const Layer& layer : pieces) before.push_back(before.back() + layer.cost());

  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  std::vector<std::vector<std::ptrdiff_t>> last_cut(stages, std::vector<std::ptrdiff_t>(count + 1));
  const auto minimize = [&](const auto& with_stage) {
    std::vector<double> best(count + 1, kImpossible);
    best[0] = 0;
    for (int stage = 0; stage < stages; ++stage) {
      auto& cuts = last_cut[stage];
      // The first stage has only one place to begin, and the last only one to end.
      for (auto end = count; end >= (stage + 1 == stages ? count : 0); --end) {
        best[end] = kImpossible;
        for (std::ptrdiff_t cut = 0; cut < (stage == 0 ? std::min<std::ptrdiff_t>(end, 1) : end); ++cut) {
          const double score = with_stage(best[cut], before[end] - before[cut]);
          if (score < best[end]) std::tie(best[end], cuts[end]) = std::pair(score, cut);
        }
      }
    }
    return best[count];
  };
  const double limit = minimize([](double so_far, double cost) { return std::max(so_far, cost); });
  minimize([&](double so_far, double cost) { return cost <= limit ? so_far + (cost * cost) : kImpossible; });

  std::vector<std::ptrdiff_t> firsts(stages);
  for (int stage = stages - 1; stage > 0; --stage) {
    firsts[stage] = last_cut[stage][stage == stages - 1 ? count : firsts[stage + 1]];
  }
  return cut_before(layers, firsts);
}

}  // namespace braid
