#include "report/expert_loads.h"

#include "support/markup.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace braid::report {
namespace {

/// The colour of the loads below `limit`, as multiples of a block's mean load.
struct Shade {
  double limit;
  const char* colour;
  const char* label;
};

constexpr std::array kShades = {Shade{1e-30, "#8f98a6", "no token"}, Shade{0.5, "#7fb3e3", "under 0.5"},
                                Shade{0.8, "#c6def4", "to 0.8"},     Shade{1.25, "#f1f3f5", "to 1.25"},
                                Shade{2, "#fbd9b0", "to 2"},         Shade{4, "#f4a460", "to 4"},
                                Shade{1e300, "#e2574c", "more"}};

constexpr double kLeft = 80;
constexpr double kTop = 16;
constexpr double kWidest = 1220;
constexpr double kRowHeight = 16;

size_t shade_of(double load) {
  return std::ranges::count_if(kShades.begin(), kShades.end() - 1, [load](const Shade& s) { return load >= s.limit; });
}

std::string legend() {
  std::string html = "<p class=key>Tokens, as a multiple of the block's mean:";
  for (const Shade& shade : kShades) html += fmt::format(R"(<i style="--c:{}"></i>{})", shade.colour, shade.label);
  return html + "</p>";
}

}  // namespace

std::string expert_loads_section(const ExpertLoads& loads) {
  constexpr double kWidestCell = 64;
  constexpr double kCellForANumber = 36;
  size_t experts = 0;
  for (const auto& [name, counts] : loads.blocks) experts = std::max(experts, counts.size());
  if (experts == 0) return "";
  const double width = std::min(kWidestCell, kWidest / static_cast<double>(experts));
  const auto left_of = [width](size_t expert) { return kLeft + (width * static_cast<double>(expert)); };

  // The cells of one colour are one path, in units of cells, so that thousands of experts take little space.
  std::array<std::string, kShades.size()> paths;
  std::string labels;
  for (size_t row = 0; row < loads.blocks.size(); ++row) {
    const auto& [name, counts] = loads.blocks[row];
    if (counts.empty()) continue;
    const double mean = std::max(std::reduce(counts.begin(), counts.end()), 1.0) / static_cast<double>(counts.size());
    const double baseline = kTop + (kRowHeight * static_cast<double>(row)) + 12;
    const auto [least, most] = std::ranges::minmax_element(counts);
    labels += fmt::format(
        "<text x={} y={} text-anchor=end>{}<title>from {:.0f} tokens at expert {} to {:.0f} at expert "
        "{}</title></text>",
        kLeft - 6, baseline, detail::markup_text(name), *least, least - counts.begin(), *most, most - counts.begin());
    for (size_t expert = 0; expert < counts.size(); ++expert) {
      paths.at(shade_of(counts[expert] / mean)) += fmt::format("M{} {}h1v1h-1", expert, row);
      if (width < kCellForANumber) continue;
      labels += fmt::format("<text class=on x={:.0f} y={} text-anchor=middle>{:.2f}</text>",
                            left_of(expert) + (width / 2), baseline, counts[expert] / mean);
    }
  }
  size_t stride = 1;
  while (width * static_cast<double>(stride) < kCellForANumber) stride *= 2;
  for (size_t expert = 0; expert < experts; expert += stride)
    labels += fmt::format("<text x={:.0f} y=11 text-anchor=middle>{}</text>", left_of(expert) + (width / 2), expert);

  std::string cells;
  for (size_t shade = 0; shade < kShades.size(); ++shade) {
    if (!paths.at(shade).empty())
      cells += fmt::format(R"(<path fill="{}" d="{}"/>)", kShades.at(shade).colour, paths.at(shade));
  }
  return fmt::format(R"x(<h3>Each expert's load in step {:.0f}</h3>{}<svg viewBox="0 0 {} {}" role="img">)x"
                     R"x(<g transform="translate({} {}) scale({:.5g} {})">{}</g>{}</svg>)x",
                     loads.step, legend(), kLeft + kWidest,
                     kTop + (kRowHeight * static_cast<double>(loads.blocks.size())), kLeft, kTop, width, kRowHeight,
                     cells, labels);
}

}  // namespace braid::report
