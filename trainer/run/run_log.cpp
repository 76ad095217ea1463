#include "run/run_log.h"

#include <braid/error.h>

#include "data/formats.h"
#include "report/run.h"
#include "support/durable.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

namespace braid::train {
namespace {

namespace fs = std::filesystem;
using report::kMetricsFile;

/// A file that each start of a run replaces, and a pattern for the first kilobytes of what braid writes there.
struct LogFile {
  const char* name;
  const char* contents;
};

constexpr LogFile kSettings = {report::kSettingsFile, "*\\[job\\]*\nmax_restarts = *"};
constexpr LogFile kLogFiles[] = {
    {kMetricsFile, R"({"step":*,"loss":*,"grad_norm":*)"}, {report::kSummaryFile, "model   *\ndata    *"}, kSettings};

bool fits(const char* pattern, const std::string& text) { return fnmatch(pattern, text.c_str(), 0) == 0; }

bool has_our_contents(const fs::path& folder, const LogFile& file) {
  std::error_code absent;
  return is_regular_file(folder / file.name, absent) && fits(file.contents, data::first_bytes(folder / file.name));
}

/// Whether `file` takes this process's standard output or error, or has taken those of an earlier job.
bool is_console_log(const fs::path& file) {
  std::error_code absent;
  if (!is_regular_file(file, absent) || access(file.c_str(), R_OK) != 0) return false;
  if (equivalent(file, "/proc/self/fd/1", absent) || equivalent(file, "/proc/self/fd/2", absent)) return true;
  const std::string start = '\n' + data::first_bytes(file);
  if (fits("\nmodel   *\ndata    *\noutput  *", start)) return true;
  // Under the name of a log, one line of braid's or of `./run`'s is enough.
  const auto any_fits = [](std::initializer_list<const char*> patterns, const std::string& text) {
    return std::ranges::any_of(patterns, [&](const char* pattern) { return fits(pattern, text); });
  };
  return any_fits({"*.log", "*.out", "*.err", "log", "log.txt"}, file.filename()) &&
         any_fits(
             {"*\nmodel   *\ndata    *", "*\nbraid: *", "*\nplan    *", "*\nWrote *", "\nrun: *", "\n\\[*/*, * s\\] *"},
             start);
}

bool is_file_of_a_model(const fs::path& file) {
  std::error_code absent;
  const fs::path folder = file.parent_path();
  const std::string extension = file.extension();
  const bool is_that_kind =
      extension == ".json" || extension == ".safetensors" || extension == ".jinja" || file.filename() == "merges.txt";
  return is_that_kind && exists(folder / "config.json", absent) &&
         (exists(folder / "model.safetensors", absent) || exists(folder / "model.safetensors.index.json", absent));
}

/// The log's files that are in `output`, as relative paths. Its subfolders may hold the user's files too.
std::vector<fs::path> log_files_in(const fs::path& output) {
  std::vector<fs::path> files;
  for (const auto& [folder, pattern] :
       {std::pair(report::kEventsFolder, "events.out.tfevents.*.braid"), {report::kTracesFolder, "step-[0-9]*.json"}}) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(output / folder, absent)) {
      if (fits(pattern, entry.path().filename())) files.push_back(folder / entry.path().filename());
    }
  }
  for (const LogFile& file : kLogFiles) {
    if (exists(output / file.name)) files.emplace_back(file.name);
  }
  return files;
}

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

void add_validation(nlohmann::ordered_json& line, double loss) {
  line["validation_loss"] = loss;
  line["validation_perplexity"] = std::exp(loss);
}

}  // namespace

void check_no_foreign_files(const fs::path& output) {
  for (const LogFile& file : kLogFiles) {
    const fs::path path = output / file.name;
    std::error_code absent;
    if (!exists(path, absent) || file_size(path, absent) == 0 || has_our_contents(output, file)) continue;
    throw UsageError("'{}' was not written by braid, and the job would replace it; move it, or set another job.output",
                     path.string());
  }
}

bool is_output_of_a_run(const fs::path& entry, const fs::path& output) {
  constexpr std::array kPatterns = {kMetricsFile,          report::kSummaryFile,  report::kSettingsFile,
                                    report::kEventsFolder, report::kTracesFolder, kCheckpointsFolder,
                                    kTokensFolder,         "report.html",         "earlier-[0-9]*"};
  std::error_code absent;
  if (equivalent(entry, output, absent)) return true;
  const fs::path folder = entry.parent_path();
  return std::ranges::any_of(kPatterns, [&](const char* pattern) { return fits(pattern, entry.filename()); }) &&
         (equivalent(folder, output, absent) || has_our_contents(folder, kSettings));
}

bool is_log_or_model(const fs::path& entry) { return is_console_log(entry) || is_file_of_a_model(entry); }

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
  const nlohmann::json last = nlohmann::json::parse(lines.back(), nullptr, /*allow_exceptions=*/false);
  return last.contains("step") && last["step"] == step && !last.contains("validation_loss");
}

void RunLog::add_validation_to_last_step(double loss) const {
  std::vector<std::string> lines = metrics_up_to(path_of(kMetricsFile), INT64_MAX);
  auto last = nlohmann::ordered_json::parse(lines.back());
  add_validation(last, loss);
  lines.back() = last.dump() + '\n';
  detail::replace_file(path_of(kMetricsFile), fmt::to_string(fmt::join(lines, "")));
}

void RunLog::flush() const { detail::flush_to_disk(folder_.location() / kMetricsFile); }

void RunLog::record(const Metrics& metrics) {
  nlohmann::ordered_json line = {{"step", metrics.step},
                                 {"loss", metrics.loss},
                                 {"grad_norm", metrics.grad_norm},
                                 {"lr", metrics.lr},
                                 {"tokens_per_second", metrics.tokens_per_second},
                                 {"peak_memory_mb", metrics.peak_memory_mb}};
  if (!metrics.has_targets) line["loss"] = nullptr;
  if (metrics.validation_loss) add_validation(line, *metrics.validation_loss);
  // A folder that has moved still gets this line, since the job will save this step there.
  append_to_file(folder_.location() / kMetricsFile, line.dump() + '\n');
  folder_.check_in_place();
  if (!events_) return;
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& item : line.items()) {
    if (item.key() != "step" && item.value().is_number()) scalars.emplace_back(item.key(), item.value());
  }
  events_->add(metrics.step, scalars);
}

}  // namespace braid::train
