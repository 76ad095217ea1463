#include "checkpoint/staging.h"

#include <braid/error.h>

#include "support/descriptor.h"
#include "support/durable.h"
#include "support/files.h"
#include "support/random_name.h"
#include "support/running_clock.h"

#include <fcntl.h>

#include <fstream>
#include <thread>

namespace braid::detail {
namespace {

constexpr const char* kHeartbeatFile = "heartbeat";

/// Returns false if the file exists.
bool create_exclusively(const std::filesystem::path& file) {
  const Descriptor created(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!created && errno != EEXIST) throw Error("cannot create '{}': {}", file.string(), system_reason());
  return static_cast<bool>(created);
}

bool can_open(const std::filesystem::path& path) {
  return static_cast<bool>(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
}

}  // namespace

std::string Staging::new_name() { return ".failure-" + random_name(); }

// An NFS client asks the server when it opens a file, and may answer `stat` from its cache.
bool Staging::is_open() const { return can_open(folder_); }
bool Staging::has_begun(int64_t step) const { return can_open(notes(step)); }
bool Staging::is_in_use() const { return can_open(folder_ / kHeartbeatFile); }

bool Staging::close() const {
  const std::filesystem::path closed = folder_.string() + ".closed";
  std::error_code error;
  rename(folder_, closed, error);
  if (error) return false;
  // A rank may be creating one last file in it.
  for (int attempt = 0; attempt < 3 && remove_all(closed, error) == static_cast<uintmax_t>(-1); ++attempt) continue;
  return true;
}

std::filesystem::path Staging::files(int64_t step) const { return folder_ / fmt::format("files-{}", step); }
std::filesystem::path Staging::notes(int64_t step) const { return folder_ / fmt::format("notes-{}", step); }

bool Staging::claim(int64_t step, int part) const {
  for (const std::filesystem::path& folder : {files(step), notes(step)}) {
    std::error_code error;
    if (create_directory(folder, error); error) throw Error("cannot create '{}': {}", folder.string(), error.message());
  }
  return create_exclusively(notes(step) / fmt::format("claim-{}", part));
}

bool Staging::finish(int64_t step, int part, int parts, const std::string& manifest, mode_t mode) const {
  DurableFile file(notes(step) / fmt::format("manifest-{}", part), mode);
  file.append(manifest);
  file.finish();
  for (int nodes = parts; nodes > 1; nodes = (nodes + 1) / 2, part /= 2) {
    const bool has_sibling = (part ^ 1) < nodes;
    if (has_sibling && create_exclusively(notes(step) / fmt::format("node-{}-of-{}", part / 2, nodes))) return false;
  }
  return true;
}

std::vector<std::string> Staging::manifests(int64_t step, int parts) const {
  std::vector<std::string> texts(parts);
  for (int part = 0; part < parts; ++part) texts[part] = read_file(notes(step) / fmt::format("manifest-{}", part));
  return texts;
}

void Staging::beat() const {
  const Descriptor file(open((folder_ / kHeartbeatFile).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  const std::string text = random_name();
  [[maybe_unused]] const auto written = write(file.get(), text.data(), text.size());
}

std::string Staging::last_beat() const {
  std::string text;
  std::ifstream(folder_ / kHeartbeatFile) >> text;
  return text;
}

bool Staging::await(const std::function<bool()>& is_over) const {
  using namespace std::chrono_literals;
  constexpr auto kLongestSilence = 3s;
  std::string heard = last_beat();
  auto deadline = RunningClock::now() + kLongestSilence;
  for (std::chrono::milliseconds pause = 5ms; is_open() && !(is_over && is_over());
       pause = std::min<std::chrono::milliseconds>(2 * pause, RunningClock::kReadEvery)) {
    const auto now = RunningClock::now();
    if (const std::string beat = last_beat(); std::exchange(heard, beat) != beat) deadline = now + kLongestSilence;
    if (now > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace braid::detail
