#include "report/run.h"

#include <braid/error.h>

#include "support/files.h"
#include "support/json.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <sstream>

namespace braid::report {
namespace {

namespace fs = std::filesystem;

std::string text_if_there(const fs::path& file) { return exists(file) ? detail::read_text(file) : ""; }

std::optional<Trace> latest_trace(const fs::path& folder) {
  int64_t latest = 0;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), step);
    if (name == fmt::format("step-{}.json", step)) latest = std::max(latest, step);
  }
  if (latest == 0) return std::nullopt;
  const fs::path file = folder / fmt::format("step-{}.json", latest);
  return Trace::from_json(detail::read_file(file), file);
}

ExpertLoads loads_in(const nlohmann::ordered_json& line, const std::string& place) {
  const auto is_count = [](const auto& count) { return count.is_number_unsigned(); };
  const auto is_counts = [&](const auto& list) { return list.is_array() && std::ranges::all_of(list, is_count); };
  const nlohmann::ordered_json& blocks = line[kExpertLoadField];
  if (!blocks.is_object() || !std::ranges::all_of(blocks, is_counts))
    throw UsageError("{}: expected {} to have a list of counts for each block", place, kExpertLoadField);
  ExpertLoads loads{.step = line["step"].get<double>()};
  for (const auto& block : blocks.items())
    loads.blocks.emplace_back(block.key(), block.value().get<std::vector<double>>());
  return loads;
}

}  // namespace

Run::Run(const fs::path& folder) : name(folder.string()) {
  const fs::path file = folder / kMetricsFile;
  if (std::error_code absent; !exists(file, absent)) {
    throw UsageError("'{}' has no {}; give the job.output of a run", folder.string(), kMetricsFile);
  }
  std::istringstream lines(detail::read_text(file));
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (detail::json_depth(line) > detail::kDeepestJson) {
      throw UsageError("{}:{}: the JSON is nested more than {} levels deep; remove that line", file.string(), number,
                       detail::kDeepestJson);
    }
    const auto parsed = nlohmann::ordered_json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (parsed.is_object() && !parsed.contains("step")) continue;  // A note of the user's.
    if (!parsed.contains("step") || !parsed["step"].is_number()) {
      // A run in progress may be writing its last line.
      if (lines.eof() || line.find_first_not_of(" \t") == std::string::npos) continue;
      throw UsageError("{}:{}: expected a JSON object with a step", file.string(), number);
    }
    for (const auto& item : parsed.items()) {
      if (item.value().is_number())
        metrics[item.key()].push_back({parsed["step"].get<double>(), item.value().get<double>()});
    }
    if (parsed.contains(kExpertLoadField)) expert_loads = loads_in(parsed, fmt::format("{}:{}", file.string(), number));
  }
  summary = text_if_there(folder / kSummaryFile);
  settings = text_if_there(folder / kSettingsFile);
  trace = latest_trace(folder / kTracesFolder);
}

}  // namespace braid::report
