#include "job/run_outputs.h"

#include <braid/error.h>

#include "data/formats.h"
#include "job/run_folder.h"
#include "report/run.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>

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

}  // namespace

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

}  // namespace braid::train
