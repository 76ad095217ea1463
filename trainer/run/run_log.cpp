#include "run/run_log.h"

#include <braid/error.h>

#include "job/run_outputs.h"
#include "report/expert_loads.h"
#include "report/run.h"
#include "support/durable.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <fstream>

namespace braid::train {
namespace {

namespace fs = std::filesystem;
using report::kMetricsFile;

fs::path new_earlier_folder(const fs::path& output) {
  for (int number = 1;; ++number) {
    fs::path folder = output / fmt::format("earlier-{}", number);
    if (!exists(folder) && create_directory(folder)) return folder;
  }
}

/// It never creates the file, which would get in the way of a user who is deleting the run's folder.
void append_to_file(const fs::path& path, const std::string& text) {
  std::ofstream file(path, std::ios::in | std::ios::ate);
  file << text;
  file.close();
  if (!file) throw Error("cannot write '{}': {}", path.string(), detail::system_reason());
}

/// The lines of the metrics up to step `last`, and those without a step, which the user has added. The last line of a
/// job that was killed may be cut short, and is dropped.
std::vector<std::string> metrics_up_to(const fs::path& file, int64_t last) {
  std::ifstream stream(file);
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream, line);) {
    const nlohmann::json metrics = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    const bool has_step = metrics.contains("step") && metrics["step"].is_number();
    if (has_step ? metrics["step"] <= last : !stream.eof() || metrics.is_object()) lines.push_back(line + '\n');
  }
  return lines;
}

/// TensorBoard draws a chart for each scalar, so a model with many experts gets a histogram for each block instead.
void add_expert_loads(report::EventFile& events, const Metrics& metrics) {
  const std::vector<BlockLoad>& blocks = metrics.routed_blocks;
  const bool has_few = std::ssize(blocks) * std::ssize(blocks.front().counts) <= report::kFewExperts;
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& [block, counts, balance_loss] : blocks) {
    const std::string tag = fmt::format("{}/{}", report::kExpertLoadField, block);
    if (!has_few) events.add_histogram(metrics.step, tag, counts);
    for (size_t expert = 0; has_few && expert < counts.size(); ++expert)
      scalars.emplace_back(fmt::format("{}/{}", tag, expert), counts[expert]);
  }
  if (has_few) events.add(metrics.step, scalars);
}

}  // namespace

fs::path RunLog::path_of(std::string_view name) const {
  folder_.check_in_place();
  return folder_.path() / name;
}

std::optional<fs::path> RunLog::begin(const Config& config, const std::string& summary) {
  std::optional<fs::path> earlier;
  for (const fs::path& file : log_files_in(folder_.path())) {
    if (!earlier) earlier = new_earlier_folder(folder_.path());
    create_directories((*earlier / file).parent_path());
    detail::rename_durably(path_of(file.native()), *earlier / file);
  }
  resume(config, summary, 0);
  return earlier;
}

void RunLog::resume(const Config& config, const std::string& summary, int64_t steps) {
  const fs::path metrics = path_of(kMetricsFile);
  detail::replace_file(metrics, fmt::to_string(fmt::join(metrics_up_to(metrics, steps), "")));
  detail::replace_file(path_of(report::kSettingsFile), to_toml(config));
  detail::replace_file(path_of(report::kSummaryFile), summary);
  if (config.metrics.tensorboard) events_.emplace(path_of(report::kEventsFolder), steps + 1);
}

void RunLog::record(const report::Trace& trace) const {
  const fs::path traces = path_of(report::kTracesFolder);
  create_directory(traces);
  detail::replace_file(traces / fmt::format("step-{}.json", trace.step), trace.to_json());
}

bool RunLog::ends_without_validation(int64_t step) const {
  const std::vector<std::string> lines = metrics_up_to(path_of(kMetricsFile), INT64_MAX);
  if (lines.empty()) return false;
  const auto last = nlohmann::ordered_json::parse(lines.back(), nullptr, /*allow_exceptions=*/false);
  return last.contains("step") && last["step"] == step && !has_validation(last);
}

void RunLog::add_validation_to_last_step(const ValidationLosses& losses) const {
  std::vector<std::string> lines = metrics_up_to(path_of(kMetricsFile), INT64_MAX);
  auto last = nlohmann::ordered_json::parse(lines.back());
  add_validation(last, losses);
  lines.back() = last.dump() + '\n';
  detail::replace_file(path_of(kMetricsFile), fmt::to_string(fmt::join(lines, "")));
}

void RunLog::restore(const std::string& line) {
  if (line.empty()) return;
  const auto metrics = nlohmann::ordered_json::parse(line);
  const auto step = metrics["step"].get<int64_t>();
  const fs::path file = path_of(kMetricsFile);
  const std::vector<std::string> lines = metrics_up_to(file, step);
  if (lines.size() > metrics_up_to(file, step - 1).size()) return;
  detail::replace_file(file, fmt::to_string(fmt::join(lines, "")));
  append(metrics);
}

void RunLog::flush() const { detail::flush_to_disk(folder_.location() / kMetricsFile); }

void RunLog::record(const Metrics& metrics) {
  append(metrics.to_json());
  if (events_ && metrics.records_expert_loads) add_expert_loads(*events_, metrics);
}

void RunLog::append(const nlohmann::ordered_json& line) {
  // A folder that has moved still gets this line, since the job will save this step there.
  append_to_file(folder_.location() / kMetricsFile, line.dump() + '\n');
  folder_.check_in_place();
  if (!events_) return;
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& item : line.items()) {
    if (item.key() != "step" && item.value().is_number() && std::isfinite(item.value().get<double>()))
      scalars.emplace_back(item.key(), item.value());
  }
  events_->add(line["step"].get<int64_t>(), scalars);
}

}  // namespace braid::train
