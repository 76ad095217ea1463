#include <braid/base/durable.h>
#include <braid/base/error.h>
#include <braid/report/run.h>
#include <braid/train/run_folder.h>

#include <nlohmann/json.hpp>

#include <fcntl.h>
#include <sys/file.h>

#include <cmath>
#include <map>
#include <sstream>

namespace braid::train {
namespace {

using report::kMetricsFile;

Config::Path new_earlier_folder(const Config::Path& output) {
  for (int number = 1;; ++number) {
    Config::Path folder = output / fmt::format("earlier-{}", number);
    if (!exists(folder) && create_directory(folder)) return folder;
  }
}

/// Of a text that `to_toml` wrote, the keys that decide what is learnt.
std::map<std::string, std::string> deciding_keys(std::istream& text) {
  std::map<std::string, std::string> values;
  std::string section;
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with('[')) section = line.substr(1, line.size() - 2);
    const size_t equals = line.find(" = ");
    if (equals == std::string::npos || (section != "training" && section != "optimizer")) continue;
    values[fmt::format("{}.{}", section, line.substr(0, equals))] = line.substr(equals + 3);
  }
  return values;
}

}  // namespace

RunFolder::RunFolder(Config::Path path) : path_(std::move(path)) {
  std::error_code error;
  create_directories(path_, error);
  if (!error) lock_ = detail::Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_ || access(path_.c_str(), W_OK) != 0) {
    throw UsageError("job.output must be a folder that can be written, but '{}' is not: {}", path_.string(),
                     error ? error.message() : detail::system_reason());
  }
  // Some network file systems have no locks, which is no reason to refuse them.
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw UsageError("another job is running in '{}'; wait for it, or set another job.output", path_.string());
  }
}

std::optional<Config::Path> RunFolder::begin(const Config& config, const std::string& summary) {
  std::optional<Config::Path> earlier;
  for (const char* name :
       {kMetricsFile, report::kSettingsFile, report::kSummaryFile, report::kEventsFolder, report::kTracesFolder}) {
    if (!exists(path_ / name)) continue;
    if (!earlier) earlier = new_earlier_folder(path_);
    rename(path_ / name, *earlier / name);
  }
  resume(config, summary, 0);
  return earlier;
}

std::vector<std::string> RunFolder::changes(const Config& config) const {
  std::ifstream file(path_ / report::kSettingsFile);
  std::istringstream present(to_toml(config));
  const auto before = deciding_keys(file);
  std::vector<std::string> changed;
  for (const auto& [key, value] : deciding_keys(present)) {
    const auto old = before.find(key);
    if (old != before.end() && old->second != value) {
      changed.push_back(fmt::format("{} from {} to {}", key, old->second, value));
    }
  }
  return changed;
}

void RunFolder::resume(const Config& config, const std::string& summary, int64_t steps) {
  std::ifstream earlier(path_ / kMetricsFile);
  std::string kept;
  for (std::string line; std::getline(earlier, line);) {
    // The last line of a job that was killed may be cut short.
    const nlohmann::json metrics = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (metrics.contains("step") && metrics["step"] <= steps) kept += line + '\n';
  }
  detail::replace_file(path_ / kMetricsFile, kept);
  detail::replace_file(path_ / report::kSettingsFile, to_toml(config));
  detail::replace_file(path_ / report::kSummaryFile, summary);
  if (config.metrics.tensorboard) events_.emplace(path_ / report::kEventsFolder, steps + 1);
  metrics_.open(path_ / kMetricsFile, std::ios::app);
}

void RunFolder::record(const report::Trace& trace) const {
  create_directories(path_ / report::kTracesFolder);
  detail::replace_file(path_ / report::kTracesFolder / fmt::format("step-{}.json", trace.step), trace.to_json());
}

void RunFolder::flush() const { detail::flush_to_disk(path_ / kMetricsFile); }

void RunFolder::record(const Metrics& metrics) {
  nlohmann::ordered_json line = {{"step", metrics.step},
                                 {"loss", metrics.loss},
                                 {"grad_norm", metrics.grad_norm},
                                 {"lr", metrics.lr},
                                 {"tokens_per_second", metrics.tokens_per_second},
                                 {"peak_memory_mb", metrics.peak_memory_mb}};
  if (metrics.validation_loss) {
    line["validation_loss"] = *metrics.validation_loss;
    line["validation_perplexity"] = std::exp(*metrics.validation_loss);
  }
  if (events_) {
    std::vector<std::pair<std::string, double>> scalars;
    for (const auto& item : line.items()) {
      if (item.key() != "step") scalars.emplace_back(item.key(), item.value());
    }
    events_->add(metrics.step, scalars);
  }
  metrics_ << line.dump() + '\n';
  if (!metrics_.flush())
    throw Error("writing '{}' failed: {}", (path_ / kMetricsFile).string(), detail::system_reason());
}

}  // namespace braid::train
