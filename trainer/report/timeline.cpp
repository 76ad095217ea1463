#include "report/timeline.h"

#include <braid/error.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/simulator.h>

#include "support/markup.h"

#include <algorithm>
#include <array>
#include <map>

namespace braid::report {
namespace {

using Span = Trace::Span;
using Kind = Trace::Kind;

/// Cuts nested spans into pieces, each of which belongs to the innermost span around it.
std::vector<Span> flattened(std::vector<Span> spans) {
  std::ranges::reverse(spans);
  std::ranges::stable_sort(spans, {}, [](const Span& span) { return std::pair(span.start, -span.end); });
  std::vector<Span> pieces;
  std::vector<Span> open;
  double now = 0;
  const auto advance_to = [&](double time) {
    while (!open.empty()) {
      const double until = std::min(time, open.back().end);
      if (until > now) pieces.push_back({open.back().kind, open.back().name, std::exchange(now, until), until});
      if (open.back().end > time) break;
      open.pop_back();
    }
    now = time;
  };
  for (const Span& span : spans) {
    advance_to(span.start);
    open.push_back(span);
  }
  advance_to(INFINITY);
  return pieces;
}

/// With each stage's mean time of computation for each kind of action.
schedule::Simulation simulate_with(const schedule::Schedule& schedule, const std::vector<std::vector<Span>>& pipeline) {
  std::map<std::string, double> times;
  for (const auto& pieces : pipeline) {
    for (const Span& piece : pieces) times[piece.name] += piece.kind == Kind::Compute ? piece.end - piece.start : 0;
  }
  std::vector<schedule::StageCosts> costs(schedule.stages(), {0, 0, 0});
  const auto microbatches = static_cast<double>(schedule.microbatches());
  for (const auto& actions : schedule.ranks) {
    for (const schedule::Action& action : actions) {
      const double share = times[schedule::to_string(action)] / microbatches;
      const double to_weight = action.kind == schedule::Kind::Backward ? 0.5
                               : action.kind == schedule::Kind::Weight ? 1
                                                                       : 0;
      if (!is_compute(action.kind)) continue;
      (action.kind == schedule::Kind::Forward ? costs[action.stage].forward : costs[action.stage].input) +=
          (1 - to_weight) * share;
      costs[action.stage].weight += to_weight * share;
    }
  }
  return schedule::simulate(schedule, costs);
}

/// A class of the page's style.
std::string_view style_of(const Span& piece) {
  if (piece.kind != Kind::Compute) return piece.kind == Kind::Waiting ? "wait" : "comm";
  const size_t letter = piece.name.find_first_of("FBIW");
  return letter == std::string::npos ? "update" : std::string_view(piece.name).substr(letter, 1);
}

std::string bars(const std::vector<std::vector<Span>>& rows, size_t stride, double length) {
  constexpr double kLeft = 64;
  constexpr double kWidth = 1260;
  constexpr size_t kRow = 24;
  constexpr double kThinnest = 0.05;
  constexpr double kLetter = 6.5;
  std::string svg = fmt::format(R"(<svg viewBox="0 0 1330 {}" role="img">)", rows.size() * kRow);
  for (size_t row = 0; row < rows.size(); ++row) {
    svg += fmt::format("<text x=0 y={}>rank {}</text>", (row * kRow) + 15, row * stride);
    for (const Span& piece : rows[row]) {
      const double x = kLeft + (kWidth * piece.start / length);
      const double width = kWidth * (piece.end - piece.start) / length;
      if (!(width >= kThinnest)) continue;
      const std::string name = detail::markup_text(piece.name);
      svg += fmt::format("<rect class={} x={:.2f} y={} width={:.2f} height={}><title>{}: {:.2f} ms</title></rect>",
                         style_of(piece), x, row * kRow, width > kLetter ? width - 0.5 : width, kRow - 3, name,
                         (piece.end - piece.start) / 1e3);
      if (piece.kind != Kind::Compute || width < kLetter * static_cast<double>(piece.name.size() + 1)) continue;
      svg += fmt::format("<text class=on x={:.1f} y={} text-anchor=middle>{}</text>", x + (width / 2),
                         (row * kRow) + 15, name);
    }
  }
  return svg + "</svg>";
}

std::string split_row(size_t rank, const std::string& host, const std::vector<Span>& pieces, double length) {
  std::array<double, 3> times{};
  for (const Span& piece : pieces) times.at(static_cast<size_t>(piece.kind)) += piece.end - piece.start;
  std::string row = fmt::format("<tr><td>{}<td>{}", rank, detail::markup_text(host));
  for (const double time : {times[0], times[1], times[2], std::max(0.0, length - times[0] - times[1] - times[2])}) {
    row += fmt::format("<td>{:.1f} ms ({:.0f}%)", time / 1e3, 100 * time / length);
  }
  return row;
}

}  // namespace

std::string timeline_section(const Trace& trace) {
  constexpr size_t kMostRows = 64;
  const schedule::Schedule schedule = schedule::parse_csv(trace.schedule, "the schedule of a trace");
  const size_t stride = trace.ranks.size() / trace.replicas_apart / schedule.ranks.size();
  if (stride == 0) throw UsageError("the trace of step {} has fewer ranks than its schedule", trace.step);
  double length = 1;
  for (const Trace::Rank& rank : trace.ranks) {
    for (const Span& span : rank.of_device()) length = std::max(length, span.end);
  }
  std::vector<std::vector<Span>> measured;
  std::string rows;
  for (size_t rank = 0; rank < trace.ranks.size(); ++rank) {
    const bool drawn = rank % stride == 0 && measured.size() < schedule.ranks.size();
    if (!drawn && trace.ranks.size() > kMostRows) continue;
    const std::vector<Span> pieces = flattened(trace.ranks[rank].of_device());
    rows += split_row(rank, trace.ranks[rank].host, pieces, length);
    if (drawn) measured.push_back(pieces);
  }

  const schedule::Simulation simulation = simulate_with(schedule, measured);
  std::vector<std::vector<Span>> simulated;
  for (const schedule::RankTimeline& rank : simulation.ranks) {
    auto& row = simulated.emplace_back();
    for (const auto& [action, start, end] : rank.actions)
      row.push_back({Kind::Compute, schedule::to_string(action), start, end});
  }
  const double scale = std::max(length, simulation.step_time);
  return fmt::format(
      "<h3>Step {} as measured{}: {:.1f} ms</h3>{}"
      "<h3>As simulated from its computation alone: {:.1f} ms, with a bubble of {:.1f}%</h3>{}"
      "<p class=key><i class=F></i>forward <i class=B></i>backward <i class=I></i>input gradient <i class=W></i>weight "
      "gradient <i class=update></i>update <i class=comm></i>communication <i class=wait></i>waiting</p>"
      "<table><tr><th>Rank<th>Host<th>Compute<th>Communication<th>Waiting<th>Other{}</table>",
      trace.step, trace.ranks[0].streams.empty() ? "" : " on the GPUs", length / 1e3, bars(measured, stride, scale),
      simulation.step_time / 1e3, 100 * simulation.bubble_share, bars(simulated, stride, scale), rows);
}

}  // namespace braid::report
