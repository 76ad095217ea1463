#include "data/token_writer.h"

#include "data/inputs.h"
#include "data/npy.h"
#include "data/trailer.h"

#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>
#include <random>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBufferedBytes = 1 << 20;

/// Whether a file ends with a trailer, and whether it has the header that braid writes. Neither if it holds no tokens.
struct Marks {
  bool trailer = false;
  bool header = false;
};

Marks marks_of(const fs::path& path) {
  try {
    const StampedFile file(path);
    const std::string start = file.read(0, kLongestHeader);
    const ArrayLayout layout = parse_npy(start, file.size(), path.string());
    return {Trailer::read(file, layout.end()).has_value(),
            start.starts_with(npy_header(layout.type.width, layout.size))};
  } catch (const UsageError&) {
    return {};
  }
}

// braid 0.1 wrote no trailer. Its files are known by their header, and its masks by tokens without a trailer too.
bool braid_wrote_tokens(const fs::path& tokens) {
  const Marks marks = marks_of(tokens);
  return marks.trailer || marks.header;
}

bool braid_wrote_mask_of(const fs::path& tokens) {
  const Marks of_mask = marks_of(mask_path(tokens));
  const Marks of_tokens = marks_of(tokens);
  return of_mask.trailer || (of_mask.header && of_tokens.header && !of_tokens.trailer);
}

/// A writer holds this lock on its partial file for as long as it lives. Empty if another process has the lock.
/// NFS locks only a file that is open for writing.
detail::Descriptor lock_partial(const fs::path& partial) {
  detail::Descriptor file(open(partial.c_str(), O_RDWR | O_CLOEXEC));
  return file && flock(file.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(file) : detail::Descriptor();
}

void remove_partials_of_killed_writers(const fs::path& tokens) {
  const std::string start = fmt::format(".{}.", tokens.filename().string());
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(absolute(tokens).parent_path(), ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(start) || fnmatch("????????.partial", name.substr(start.size()).c_str(), 0) != 0) continue;
    if (lock_partial(entry.path())) remove(entry.path(), ignored);
  }
}

// Several hosts may be writing the same file, so each has a name of its own for it.
fs::path new_partial_name(const fs::path& tokens) {
  return detail::partial_name(fmt::format("{}.{:08x}", tokens.string(), std::random_device()()));
}

}  // namespace

bool has_trailer(const fs::path& file) { return marks_of(file).trailer; }

TokenWriter::Array::Array(fs::path path, const fs::path& partial, size_t width, mode_t mode)
    : path_(std::move(path)),
      partial_(partial),
      file_(partial_.path(), mode),
      lock_(lock_partial(partial)),
      width_(width),
      buffer_(npy_header(width, 0)) {}

void TokenWriter::Array::append(std::string_view bytes) {
  buffer_ += bytes;
  if (buffer_.size() < kBufferedBytes) return;
  file_.append(buffer_);
  buffer_.clear();
}

void TokenWriter::Array::append(Array& other) {
  other.file_.append(std::exchange(other.buffer_, {}));
  const StampedFile source(other.partial_.path());
  for (int64_t at = std::ssize(npy_header(other.width_, 0)); at < source.size(); at += kBufferedBytes)
    append(source.read(at, kBufferedBytes));
}

void TokenWriter::Array::finish(int64_t size) {
  file_.append(buffer_);
  file_.overwrite(0, npy_header(width_, size));
  file_.finish();
}

void TokenWriter::Array::publish() {
  detail::rename_durably(partial_.path(), path_);
  partial_.keep();
}

TokenWriter::TokenWriter(fs::path path, int64_t vocabulary, mode_t mode)
    : path_(std::move(path)),
      width_(width_of(vocabulary - 1)),
      mode_(mode),
      tokens_(path_, new_partial_name(path_), width_, mode) {
  if (std::error_code absent; exists(path_, absent) && file_size(path_, absent) > 0 && !braid_wrote_tokens(path_)) {
    throw UsageError("'{}' is there already, and braid did not write it; move it, or choose another name",
                     path_.string());
  }
  remove_partials_of_killed_writers(path_);
  if (!exists(symlink_status(mask_path(path_))) || braid_wrote_mask_of(path_)) return;
  throw UsageError(
      "'{}' would be taken as the mask of '{}', but braid did not write it; move it, or choose another name",
      mask_path(path_).string(), path_.string());
}

void TokenWriter::append(std::span<const int32_t> tokens, bool trained_on) {
  if (!trained_on && !tokens.empty() && !mask_) {
    mask_.emplace(mask_path(path_), new_partial_name(path_), 1, mode_);
    append_to_mask(size_, /*trained_on=*/true);
  }
  bytes_.clear();
  IntegerType{sizeof(int32_t)}.append_as(width_, {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()},
                                         bytes_);
  tokens_.append(bytes_);
  if (mask_) append_to_mask(std::ssize(tokens), trained_on);
  size_ += std::ssize(tokens);
}

void TokenWriter::end_record(RecordKind kind) {
  if (!record_ends_) record_ends_.emplace(path_, new_partial_name(path_), 1, mode_);
  record_ends_->append({reinterpret_cast<const char*>(&size_), sizeof(size_)});
  ++records_;
  kind_ = std::max(kind_, kind);
}

void TokenWriter::append_to_mask(int64_t count, bool trained_on) {
  for (; count > 0; count -= kBufferedBytes) {
    bytes_.assign(std::min(count, kBufferedBytes), trained_on ? 1 : 0);
    mask_->append(bytes_);
    mask_checksum_.add(bytes_);
  }
}

// The tokens take their name last, so whoever sees them also sees their mask. After a crash in between, the older
// tokens' trailer shows that the mask beside them is not theirs.
void TokenWriter::finish(const TokenizerFiles& tokenizer) {
  const std::string mask = mask_ ? mask_checksum_.text() : "";
  tokens_.append(Trailer::format(mask, tokenizer, records_, kind_));
  if (record_ends_) tokens_.append(*record_ends_);
  tokens_.finish(size_);
  if (mask_) {
    mask_->append(Trailer::format(mask, {}));
    mask_->finish(size_);
    mask_->publish();
  } else if (std::error_code error; !remove(mask_path(path_), error) && error) {
    throw Error("cannot remove the old mask '{}': {}", mask_path(path_).string(), error.message());
  }
  tokens_.publish();
}

}  // namespace braid::data
