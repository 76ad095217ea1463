#include "report/page.h"

#include "report/chart.h"
#include "report/timeline.h"
#include "support/durable.h"
#include "support/files.h"
#include "support/markup.h"
#include "support/unfinished.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

namespace braid::report {
namespace {

using detail::markup_text;

constexpr const char* kHead = R"(<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta name=viewport content="width=device-width">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1340px; margin: 24px auto; padding: 0 20px }
h1 { font-size: 22px } h2 { font-size: 18px; margin-top: 36px } h3 { font-size: 14px; margin: 14px 0 4px }
h2, td, pre { overflow-wrap: anywhere }
pre { background: #f4f6f8; padding: 10px 14px; border-radius: 4px; white-space: pre-wrap; font-size: 13px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 24px 3px 0; border-bottom: 1px solid #e3e6ea }
i { display: inline-block; width: 12px; height: 12px; margin: 0 6px -1px 0 } .key i { margin-left: 12px }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(360px, 1fr)); gap: 0 20px }
svg { width: 100%; font-size: 11px } text { fill: #566070 } text.on { fill: #1c2330; pointer-events: none }
polyline { fill: none; stroke-width: 1.5 } .grid { stroke: #e3e6ea } .none { color: #566070 }
rect { fill: var(--c) } i { background: var(--c) }
.F { --c: #9cc7f0 } .B { --c: #a3d9a5 } .I { --c: #fbc687 } .W { --c: #d3bdeb } .update { --c: #efe18f }
.comm { --c: #c8362f } .wait { --c: #e3e6ea }
</style>
)";

struct Measure {
  std::string key;
  std::string title;
  bool from_zero;
  bool is_optional = false;  ///< Whether a page leaves the measure out if none of its runs has it.
};

const std::array kMeasures = {Measure{"loss", "Loss", false},
                              Measure{"validation_loss", "Validation loss", false},
                              Measure{"balance_loss", "Balance loss", false, true},
                              Measure{"max_expert_load", "Busiest expert, 1 if even", true, true},
                              Measure{"grad_norm", "Gradient norm", true},
                              Measure{"lr", "Learning rate", true},
                              Measure{"tokens_per_second", "Tokens a second", true},
                              Measure{"mfu", "Model FLOPs utilisation, 0 to 1", true, true},
                              Measure{"peak_memory_mb", "Peak memory, MB", true}};

std::string colour_of(size_t run) {
  constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"};
  return kColours.at(run % kColours.size());
}

std::vector<Point> points_of(const Run& run, const std::string& key) {
  return run.metrics.contains(key) ? run.metrics.at(key) : std::vector<Point>();
}

std::vector<Measure> measures_of(const std::vector<Run>& runs) {
  std::vector<Measure> measures;
  for (const Measure& measure : kMeasures) {
    const auto has_it = [&](const Run& run) { return run.metrics.contains(measure.key); };
    if (!measure.is_optional || std::ranges::any_of(runs, has_it)) measures.push_back(measure);
    // Each named validation set has its loss under "validation_loss/NAME".
    std::set<std::string> named;
    for (const Run& run : runs) {
      for (const auto& [key, points] : run.metrics) {
        if (key.starts_with(measure.key + "/")) named.insert(key);
      }
    }
    if (!named.empty() && !std::ranges::any_of(runs, has_it) && !measure.is_optional) measures.pop_back();
    for (const std::string& key : named) {
      measures.push_back({key, fmt::format("{}, {}", measure.title, markup_text(key.substr(measure.key.size() + 1))),
                          measure.from_zero});
    }
  }
  return measures;
}

std::string labelled(const Run& run, size_t index) {
  return fmt::format(R"(<i style="--c:{}"></i>{})", colour_of(index), markup_text(run.name));
}

std::string latest_figures(const std::vector<Run>& runs) {
  std::string html = "<table><tr><th>Run<th>Step";
  for (const Measure& measure : measures_of(runs)) html += fmt::format("<th>{}", measure.title);
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::vector<Point> steps = points_of(runs[i], "step");
    html += fmt::format("<tr><td>{}<td>{:.0f}", labelled(runs[i], i), steps.empty() ? 0 : steps.back().step);
    for (const Measure& measure : measures_of(runs)) {
      const std::vector<Point> points = points_of(runs[i], measure.key);
      html += points.empty() ? "<td>" : fmt::format("<td>{:.5g}", points.back().value);
    }
  }
  return html + "</table>";
}

/// Whether the file begins as the pages of every version of braid do.
bool is_own_page(const std::filesystem::path& file) {
  std::string start(size_t{16} << 10, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return start.starts_with("<!doctype html>\n<html lang=en>\n") &&
         start.find("</style>\n<title>braid: ") != std::string::npos;
}

}  // namespace

std::string page(const std::vector<Run>& runs) {
  std::string html = fmt::format("{}<title>braid: {}</title>\n<h1>Training report</h1>\n{}\n<div class=charts>", kHead,
                                 markup_text(runs.front().name), latest_figures(runs));
  for (const auto& [key, title, from_zero, is_optional] : measures_of(runs)) {
    std::vector<Curve> curves;
    for (size_t i = 0; i < runs.size(); ++i) curves.push_back({runs[i].name, colour_of(i), points_of(runs[i], key)});
    html += fmt::format("<div><h3>{}</h3>{}</div>\n", title, line_chart(curves, from_zero));
  }
  html += "</div>\n";
  for (size_t i = 0; i < runs.size(); ++i) {
    const Run& run = runs[i];
    html += fmt::format(
        "<h2>{}</h2>\n<pre>{}</pre>\n{}{}\n<details><summary>Settings</summary><pre>{}</pre></details>\n",
        labelled(run, i), markup_text(run.summary), expert_loads_section(run.expert_loads),
        run.trace ? timeline_section(*run.trace) : "<p class=none>No step has been traced; see trace.steps.</p>",
        markup_text(run.settings));
  }
  return html;
}

void write_page(const std::filesystem::path& file, const std::string& html) {
  std::error_code absent;
  const std::filesystem::file_status old = status(file, absent);
  // A pipe or a device holds nothing to keep, and a folder or a path that leads nowhere is refused here.
  if (exists(old) ? !is_regular_file(old) : !is_directory(absolute(file).parent_path(), absent)) {
    return detail::write_file(file, html);
  }
  if (exists(old) && file_size(file) > 0 && !is_own_page(file)) {
    throw UsageError("'{}' is there already, and is no report of braid's; move it, or give another --output",
                     file.string());
  }
  const std::filesystem::path target = exists(old) ? canonical(file) : file;
  detail::Unfinished partial(detail::partial_name(target));
  detail::DurableFile page(partial.path());
  if (exists(old)) permissions(partial.path(), old.permissions());
  page.append(html);
  page.finish();
  detail::rename_durably(partial.path(), target);
  partial.keep();
}

}  // namespace braid::report
