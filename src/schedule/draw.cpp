#include <braid/schedule/draw.h>

#include "support/markup.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <set>
#include <vector>

namespace braid::schedule {
namespace {

/// An action's columns, or pixels.
struct Span {
  Action action;
  int first;
  int width;
};

/// Leaves out the actions that round to nothing, so the size of a drawing follows `width`, however long the step.
std::vector<Span> spans(const RankTimeline& rank, double step_time, int width) {
  const auto column = [&](double time) { return static_cast<int>(std::lround(time / step_time * width)); };
  std::vector<Span> visible;
  for (const auto& [action, start, end] : rank.actions) {
    if (end > start && column(end) > column(start))
      visible.push_back({action, column(start), column(end) - column(start)});
  }
  return visible;
}

/// The step's length, in units of its shortest action that takes any time.
double step_in_cells(const Simulation& simulation) {
  double cells = 1;
  for (const RankTimeline& rank : simulation.ranks) {
    for (const auto& [action, start, end] : rank.actions) {
      if (end > start) cells = std::max(cells, simulation.step_time / (end - start));
    }
  }
  return cells;
}

int longest_name(const Simulation& simulation) {
  Action widest{0, Kind::Forward, 0};
  for (const RankTimeline& rank : simulation.ranks) {
    for (const TimedAction& timed : rank.actions) {
      widest.stage = std::max(widest.stage, timed.action.stage);
      widest.microbatch = std::max(widest.microbatch, timed.action.microbatch);
    }
  }
  return static_cast<int>(to_string(widest).size());
}

class SvgPicture {
 public:
  explicit SvgPicture(const Simulation& simulation)
      : simulation_(simulation),
        width_(static_cast<int>(std::clamp(step_in_cells(simulation) * kCell, kNarrowest, kWidest))) {}

  std::string draw(std::string_view title) && {
    const int ranks = static_cast<int>(simulation_.ranks.size());
    const int bottom = kTop + (ranks * kRow);
    add(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
        R"(font-family="sans-serif" font-size="12"><rect width="{0}" height="{1}" fill="#fff"/>)",
        kLeft + width_ + kMargin, bottom + 32);
    add(R"(<text x="{}" y="20"><tspan font-weight="bold">{}</tspan>: step time {:g}, bubble {:.1f}%, )"
        "peak activations {:g}</text>",
        kMargin, braid::detail::markup_text(title), simulation_.step_time, 100 * simulation_.bubble_share,
        simulation_.peak_activations);
    for (int rank = 0; rank < ranks; ++rank) draw_rank(rank);

    for (size_t kind = 0; kind < kStyles.size(); ++kind) {
      const int x = kLeft + (static_cast<int>(kind) * 140);
      add(R"(<rect x="{}" y="{}" width="12" height="12" fill="{}"/><text x="{}" y="{}">{}</text>)", x, bottom + 10,
          kStyles.at(kind).light, x + 17, bottom + 20, kStyles.at(kind).meaning);
    }
    add("</svg>");
    return std::move(svg_);
  }

 private:
  static constexpr int kMargin = 10;
  static constexpr int kLeft = 64;
  static constexpr int kTop = 32;
  static constexpr int kRow = 24;
  static constexpr int kCell = 16;
  static constexpr int kDigit = 7;
  static constexpr double kNarrowest = 800;
  static constexpr double kWidest = 2400;

  /// A rank's stages are light and dark in turn.
  struct Style {
    std::string_view meaning;
    std::string_view light;
    std::string_view dark;
  };
  static constexpr std::array<Style, 4> kStyles = {{
      {"F forward", "#9cc7f0", "#1f62ad"},
      {"B backward", "#a3d9a5", "#27753a"},
      {"I input gradient", "#fbc687", "#b3560a"},
      {"W weight gradient", "#d3bdeb", "#70459f"},
  }};

  template <typename... Args>
  void add(fmt::format_string<Args...> line, Args&&... args) {
    fmt::format_to(std::back_inserter(svg_), line, std::forward<Args>(args)...);
    svg_ += '\n';
  }

  void draw_rank(int rank) {
    const RankTimeline& timeline = simulation_.ranks[rank];
    std::set<int> stages;
    for (const TimedAction& timed : timeline.actions) stages.insert(timed.action.stage);

    add(R"svg(<g transform="translate({} {})" text-anchor="middle"><text x="-6" y="15" text-anchor="end">rank {}</text>)svg"
        R"(<rect width="{}" height="{}" fill="#eee"/>)",
        kLeft, kTop + (rank * kRow), rank, width_, kRow - 2);
    for (const auto& [action, first, width] : spans(timeline, simulation_.step_time, width_)) {
      const bool dark = std::distance(stages.begin(), stages.find(action.stage)) % 2 == 1;
      const Style& style = kStyles.at(static_cast<size_t>(action.kind));
      const int gap = width > 3 ? 1 : 0;
      add(R"(<rect x="{}" width="{}" height="{}" fill="{}"><title>{}</title></rect>)", first, width - gap, kRow - 2,
          dark ? style.dark : style.light, to_string(action));
      const std::string number = std::to_string(action.microbatch);
      if (static_cast<int>(number.size()) * kDigit >= width) continue;
      add(R"(<text x="{}" y="15"{}>{}</text>)", first + ((width - gap) / 2), dark ? R"( fill="#fff")" : "", number);
    }
    add("</g>");
  }

  const Simulation& simulation_;
  int width_;
  std::string svg_;
};

}  // namespace

std::string to_text(const Simulation& simulation, int width) {
  constexpr int kMostBands = 4;
  const size_t digits = std::to_string(simulation.ranks.size() - 1).size();
  const int cell = longest_name(simulation) + 1;
  const int room = std::max(width, 40) - static_cast<int>(digits + std::string_view("rank   ").size());
  const int band = room / cell * cell;
  const double named_columns = std::round(step_in_cells(simulation) * cell);
  const bool named = named_columns <= kMostBands * band;
  const int columns = named ? static_cast<int>(named_columns) : band;

  std::vector<std::string> rows;
  for (const RankTimeline& rank : simulation.ranks) {
    std::string& row = rows.emplace_back(columns, '.');
    for (const Span& span : spans(rank, simulation.step_time, columns)) {
      const std::string name = to_string(span.action);
      const bool fits = named && static_cast<int>(name.size()) <= span.width;
      const std::string drawn = fits ? fmt::format("{:-<{}} ", name, span.width - 1)
                                     : std::string(span.width, to_string(span.action.kind).front());
      row.replace(span.first, span.width, drawn, 0, span.width);
    }
  }

  std::string text;
  for (int first = 0; first < columns; first += band) {
    if (first > 0) text += '\n';
    for (size_t rank = 0; rank < rows.size(); ++rank) {
      text += fmt::format("rank {:>{}}  {}", rank, digits, rows[rank].substr(first, band));
      text.erase(text.find_last_not_of(' ') + 1) += '\n';
    }
  }
  return text;
}

std::string to_svg(const Simulation& simulation, std::string_view title) { return SvgPicture(simulation).draw(title); }

}  // namespace braid::schedule
