#include <braid/base/choices.h>
#include <braid/pipeline/split.h>

#include <algorithm>
#include <limits>

namespace braid {
namespace {

Stages cut_before(const Layers& layers, std::vector<std::ptrdiff_t> firsts) {
  firsts.push_back(std::ssize(layers));
  Stages stages;
  for (size_t i = 0; i + 1 < firsts.size(); ++i) {
    stages.emplace_back(layers.begin() + firsts[i], layers.begin() + firsts[i + 1]);
  }
  return stages;
}

}  // namespace

Stages split(const Layers& layers, const std::vector<std::string>& points) {
  std::vector<std::string> names;
  names.reserve(layers.size());
  for (const Layer& layer : layers) names.push_back(layer.name());

  std::vector<std::ptrdiff_t> firsts = {0};
  for (const std::string& point : points) {
    const auto first = std::ranges::find(names, point) - names.begin();
    if (first == std::ssize(names)) {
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
  return cut_before(layers, std::move(firsts));
}

// Dynamic programming over (stages, layers) prefixes, twice: first for the least possible cost of the costliest stage,
// then, among the cuts that keep to it, for the least sum of squared costs, which evens out the other stages.
Stages balance(const Layers& layers, int stages) {
  const auto count = std::ssize(layers);
  if (stages < 1 || stages > count) {
    throw UsageError("cannot cut {} layers into {} stages; the number of stages must be from 1 to {}", count, stages,
                     count);
  }
  std::vector<double> before = {0};
  for (const Layer& layer : layers) before.push_back(before.back() + layer.cost());

  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  std::vector<std::vector<std::ptrdiff_t>> last_cut(stages, std::vector<std::ptrdiff_t>(count + 1));
  const auto minimize = [&](const auto& with_stage) {
    std::vector<double> best(count + 1, kImpossible);
    best[0] = 0;
    for (auto& cuts : last_cut) {
      for (auto end = count; end >= 0; --end) {
        best[end] = kImpossible;
        for (std::ptrdiff_t cut = 0; cut < end; ++cut) {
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
  return cut_before(layers, std::move(firsts));
}

}  // namespace braid
