#include "job/run_cache.h"

#include "data/inputs.h"
#include "data/token_writer.h"
#include "support/checksum.h"
#include "support/durable.h"
#include "support/progress_bar.h"
#include "support/stamp.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace braid::train {
namespace {

namespace fs = std::filesystem;

/// Reading or making so many bytes is work that the next start should be spared.
constexpr int64_t kCostlyBytes = int64_t{64} << 20;

nlohmann::json empty_index() { return {{"facts", nlohmann::json::object()}, {"tokens", nlohmann::json::object()}}; }

/// Null for an index that is missing or damaged. All that it held can be computed again.
nlohmann::json read_index(const fs::path& file) {
  if (std::error_code absent; !is_regular_file(file, absent)) return nullptr;
  nlohmann::json index = nlohmann::json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  return index.is_object() && index["facts"].is_object() && index["tokens"].is_object() ? index : nlohmann::json();
}

std::string checksum_of_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(size_t{1} << 17, '\0');
  detail::Checksum checksum;
  detail::ProgressBar bar("hashing " + path.filename().string(), static_cast<int64_t>(file_size(path)));
  for (int64_t done = 0; file.read(block.data(), std::ssize(block)) || file.gcount() > 0; done += file.gcount()) {
    checksum.add(std::string_view(block).substr(0, file.gcount()));
    bar.show(done);
  }
  if (!file.eof()) throw UsageError("cannot read '{}': {}", path.string(), detail::system_reason());
  return checksum.text();
}

}  // namespace

RunCache::RunCache(Path output, std::string obstacle)
    : output_(std::move(output)),
      obstacle_(std::move(obstacle)),
      committed_(read_index(output_ / kCacheFile)),
      on_disk_(committed_),
      index_(committed_.is_null() ? empty_index() : committed_),
      used_(empty_index()) {}

RunCache::RunCache(const RunFolder& folder) : RunCache(folder.path(), "") { held_ = &folder; }

RunCache::~RunCache() {
  if (made_.empty()) return;
  try {
    for (const std::string& name : made_) remove_tokens(name);
    rmdir((output_ / kTokensFolder).c_str());
    committed_.is_null() ? static_cast<void>(remove(output_ / kCacheFile)) : write_index(committed_);
  } catch (const std::exception&) {
    return;  // The index still lists what could not be removed, so a later job prunes it.
  }
}

void RunCache::build_on(const Path& output) {
  const Json index = read_index(output / kCacheFile);
  if (index.is_null()) return;
  base_ = output;
  base_tokens_ = index["tokens"];
  index_["facts"].update(index["facts"]);
}

RunCache::Json RunCache::remember(std::string_view kind, const std::vector<Path>& files,
                                  const std::function<Json()>& compute) {
  std::string stamps(kind);
  int64_t bytes = 0;
  for (const Path& file : files) {
    const auto stamp = detail::FileStamp::of(file);
    stamps += fmt::format(" {} {} {} {}", stamp.inode, stamp.size, stamp.modified_ns, stamp.changed_ns);
    bytes += stamp.size;
  }
  const std::string key = detail::checksum(stamps);
  if (!index_["facts"].contains(key)) {
    Json fact = compute();
    index_["facts"][key] = new_facts_[key] = std::move(fact);
    bytes_read_ += bytes;
  }
  return used_["facts"][key] = index_["facts"][key];
}

std::string RunCache::checksum_of(const Path& file) {
  return remember("checksum", {file}, [&] { return checksum_of_file(file); });
}

RunCache::Path RunCache::token_file(const std::string& name) const {
  return (base_tokens_.contains(name) && !index_["tokens"].contains(name) ? base_ : output_) / kTokensFolder / name;
}

RunCache::Json RunCache::find_tokens(const std::string& name) {
  if (!index_["tokens"].contains(name)) return base_tokens_.value(name, Json());
  return used_["tokens"][name] = index_["tokens"][name];
}

void RunCache::make_tokens(const std::string& name, const std::function<Json()>& make) {
  if (held_ == nullptr) throw UsageError("{}", obstacle_);
  held_->check_in_place();
  base_tokens_.erase(name);
  const Path folder = output_ / kTokensFolder;
  std::error_code error;
  if (create_directory(folder, error); error) throw Error("cannot create '{}': {}", folder.string(), error.message());
  if (const Path file = token_file(name);
      exists(file) && !index_["tokens"].contains(name) && !data::has_trailer(file)) {
    throw UsageError("'{}' was not written by braid, and the job would replace it; move it, or set another job.output",
                     file.string());
  }
  if (index_["tokens"].contains(name)) remove_tokens(name);  // It has been damaged.
  made_.push_back(name);
  Json description = make();
  index_["tokens"][name] = std::move(description);
  // At once, so that a job that is killed or refused before its first step keeps hours of tokenising.
  std::cmp_greater(file_size(token_file(name)), kCostlyBytes) ? commit() : write_index(index_);
}

void RunCache::add_facts(const Json& facts) {
  index_["facts"].update(facts);
  used_["facts"].update(facts);
}

bool RunCache::was_costly() const { return !made_.empty() || bytes_read_ > kCostlyBytes; }

void RunCache::commit() {
  if (held_ == nullptr) return;
  write_index(index_);
  committed_ = index_;
  made_.clear();
}

void RunCache::prune(const std::vector<Path>& in_use) {
  held_->check_in_place();
  std::error_code absent;
  for (const auto& item : index_["tokens"].items()) {
    const auto is_this = [&](const Path& file) { return equivalent(file, token_file(item.key()), absent); };
    if (std::ranges::any_of(in_use, is_this)) find_tokens(item.key());
    if (!used_["tokens"].contains(item.key())) remove_tokens(item.key());
  }
  // The partial files of a job that was killed while it tokenised.
  for (const auto& entry : fs::directory_iterator(output_ / kTokensFolder, absent)) {
    if (fnmatch(".*-????????????????.npy*.partial", entry.path().filename().c_str(), 0) == 0) remove(entry.path());
  }
  index_ = used_;
  commit();
}

void RunCache::write_index(const Json& index) {
  if (index == on_disk_) return;
  held_->check_in_place();
  detail::replace_file(output_ / kCacheFile, index.dump(-1, ' ', false, Json::error_handler_t::replace));
  on_disk_ = index;
}

void RunCache::remove_tokens(const std::string& name) const {
  held_->check_in_place();
  const Path file = token_file(Path(name).filename());
  remove(file);
  remove(data::mask_path(file));
}

BorrowedCache::~BorrowedCache() {
  cache.reset();
  folder.reset();
  std::error_code ignored;
  if (!scratch.empty()) remove_all(scratch, ignored);
}

void BorrowedCache::borrow_for_reading(const fs::path& output) {
  constexpr const char* kPrefix = ".braid-scratch-";
  std::error_code absent;
  const bool is_in_output = is_directory(output, absent) && access(output.c_str(), W_OK) == 0;
  for (const auto& entry : fs::directory_iterator(output, absent)) {
    if (!entry.path().filename().string().starts_with(kPrefix) || !exists(entry.path() / kTokensFolder, absent))
      continue;
    try {
      const RunFolder left_by_a_killed_command(entry.path());
      remove_all(entry.path(), absent);
    } catch (const UsageError&) {
      continue;  // Its command is still running.
    }
  }
  std::string name = (is_in_output ? output : fs::temp_directory_path()) / fmt::format("{}XXXXXX", kPrefix);
  if (mkdtemp(name.data()) == nullptr) throw Error("cannot create '{}': {}", name, detail::system_reason());
  cache.emplace(folder.emplace(scratch = name)).build_on(output);
}

void BorrowedCache::borrow(const fs::path& output) {
  try {
    cache.emplace(folder.emplace(output));
  } catch (const UsageError& error) {
    cache.emplace(output, fmt::format("the data must be prepared in job.output, but {}", error.what()));
  }
}

}  // namespace braid::train
