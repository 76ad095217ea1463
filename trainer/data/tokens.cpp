#include "data/tokens.h"

#include "data/token_file.h"
#include "support/checksum.h"
#include "support/progress_bar.h"
#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <set>

namespace braid::data {
namespace {

/// Computes `Tokens::Digest::checksum`, which tokens.h defines.
class BlockChecksum {
 public:
  /// The most tokens that the next `add` may bring.
  int64_t room() const { return kBlock - count_; }

  /// `mask` has a byte for each token, or is empty if all of them are trained on.
  void add(const IntegerType& type, std::string_view tokens, uint64_t largest, std::string_view mask) {
    if (width_of(largest) > width_) {
      const std::string narrow = tokens_;
      tokens_.clear();
      IntegerType{width_}.append_as(width_of(largest), narrow, tokens_);
      width_ = width_of(largest);
    }
    if (mask.find('\0') != std::string_view::npos) {
      mask_.resize(count_, 1);
      mask_ += mask;
    }
    count_ += static_cast<int64_t>(tokens.size() / type.width);
    // A whole block that is stored as it is hashed needs no copy, which would take as long as all the rest.
    if (room() == 0 && tokens_.empty() && type.width == width_ && !type.big_endian) return end_block(tokens);
    type.append_as(width_, tokens, tokens_);
    if (room() == 0) end_block(tokens_);
  }

  std::string finish() {
    if (count_ > 0) end_block(tokens_);
    return checksum_.text();
  }

 private:
  static constexpr int64_t kBlock = 1 << 16;

  void end_block(std::string_view tokens) {
    if (!mask_.empty()) mask_.resize(count_, 1);
    checksum_.add(std::string(1, static_cast<char>(width_)));
    checksum_.add(tokens);
    checksum_.add(std::string(1, mask_.empty() ? 0 : 1));
    checksum_.add(mask_);
    tokens_.clear();
    mask_.clear();
    width_ = 1;
    count_ = 0;
  }

  detail::Checksum checksum_;
  std::string tokens_;
  std::string mask_;  // Empty until the block has a token that is not trained on.
  size_t width_ = 1;
  int64_t count_ = 0;
};

}  // namespace

struct Tokens::Parts {
  /// Calls `visit(file, position in it, the values there)` for each file that `values`, from `start` on, lie in.
  template <typename Visit>
  void for_files(int64_t start, std::span<int64_t> values, const Visit& visit) const {
    if (start < 0 || std::ssize(values) > ends.back() - start)
      throw Error("cannot read {} tokens from position {} of {}", values.size(), start, ends.back());
    while (!values.empty()) {
      const auto end = std::ranges::upper_bound(ends, start);
      const TokenFile& file = files[end - ends.begin()];
      const int64_t count = std::min<int64_t>(std::ssize(values), *end - start);
      visit(file, start - *end + file.tokens.layout.size, values.first(count));
      values = values.subspan(count);
      start += count;
    }
  }

  /// Returns the largest of the tokens in `bytes`, which `array` has from `position` on.
  uint64_t check_tokens(const StoredArray& array, int64_t position, std::string_view bytes) const {
    const uint64_t largest = array.layout.type.largest(bytes);
    if (std::cmp_less(largest, vocabulary)) return largest;
    const auto [token, at] = first_outside(array, bytes, vocabulary);
    throw UsageError(
        "'{}' has the token {} at position {}, but the model's vocabulary runs from 0 to {}; use the model's "
        "tokenizer, or raise model.vocabulary to add rows for new tokens",
        array.file->path().string(), token, position + at, vocabulary - 1);
  }

  /// Returns the mask in `bytes`, which `array` has from `position` on, as bytes of 0 and 1.
  std::string checked_mask(const StoredArray& array, int64_t position, std::string_view bytes) const {
    const IntegerType& type = array.layout.type;
    std::string mask;
    if (type.largest(bytes) <= 1) {
      type.append_as(1, bytes, mask);
    } else if (rules == Rules::Original) {
      for (size_t at = 0; at < bytes.size(); at += type.width) mask += type.first(bytes.substr(at)) != 0 ? '\1' : '\0';
    } else {
      const auto [value, at] = first_outside(array, bytes, 2);
      throw UsageError("the mask '{}' has {} at position {}; a mask has 1 for a token to train on, and otherwise 0",
                       array.file->path().string(), value, position + at);
    }
    return mask;
  }

  /// The first value that is negative or at least `limit`, and its index. There has to be one.
  static std::pair<int64_t, int64_t> first_outside(const StoredArray& array, std::string_view bytes, int64_t limit) {
    std::vector<int64_t> values(bytes.size() / array.layout.type.width);
    array.layout.type.decode(bytes, values);
    const auto found = std::ranges::find_if(values, [limit](int64_t value) { return value < 0 || value >= limit; });
    return {*found, found - values.begin()};
  }

  int64_t vocabulary = 0;
  Rules rules = Rules::Current;
  std::vector<TokenFile> files;
  std::vector<int64_t> ends;
};

Tokens::Tokens(const std::vector<std::filesystem::path>& files, int64_t vocabulary, Rules rules) {
  if (files.empty()) throw UsageError("a corpus needs at least one file");
  // Every rank reads these samples at its start, so their sum is bounded.
  const int64_t sampled_bytes = std::max<int64_t>((256 << 10) / std::ssize(files), 1 << 10);
  Parts parts{vocabulary, rules};
  int64_t end = 0;
  for (const std::filesystem::path& path : files) {
    end += parts.files.emplace_back(path, rules, sampled_bytes).tokens.layout.size;
    parts.ends.push_back(end);
  }
  parts_ = std::make_shared<const Parts>(std::move(parts));
}

int64_t Tokens::size() const { return parts_->ends.back(); }

std::vector<int64_t> Tokens::ends() const { return parts_->ends; }

std::vector<std::filesystem::path> Tokens::files() const {
  std::vector<std::filesystem::path> paths;
  for (const TokenFile& file : parts_->files) {
    paths.push_back(file.tokens.file->path());
    if (file.mask) paths.push_back(file.mask->file->path());
    if (file.records && !file.tokens.trailer) paths.push_back(file.records->path());
  }
  return paths;
}

TokenizerFiles Tokens::tokenizer() const {
  TokenizerFiles first;
  std::filesystem::path first_path;
  std::set<std::string> seen = {""};
  for (const TokenFile& file : parts_->files) {
    const StoredArray& array = file.tokens;
    if (!array.trailer || !seen.insert(array.trailer->tokenizer_checksum()).second) continue;
    TokenizerFiles recorded = array.trailer->tokenizer(*array.file);
    if (first.empty()) {
      first = std::move(recorded);
      first_path = array.file->path();
    } else if (tokenizer_digest(recorded) != tokenizer_digest(first)) {
      throw UsageError("'{}' and '{}' were prepared with different tokenizers; prepare both with the model's",
                       first_path.string(), array.file->path().string());
    }
  }
  return first;
}

void Tokens::read(int64_t start, std::span<int64_t> tokens) const {
  parts_->for_files(start, tokens, [this](const TokenFile& file, int64_t position, std::span<int64_t> values) {
    StampedFile::Reader reader(*file.tokens.file);
    const std::string_view bytes = file.tokens.read(reader, position, std::ssize(values));
    parts_->check_tokens(file.tokens, position, bytes);
    file.tokens.layout.type.decode(bytes, values);
  });
}

void Tokens::read_mask(int64_t start, std::span<int64_t> mask) const {
  std::ranges::fill(mask, 1);
  parts_->for_files(start, mask, [this](const TokenFile& file, int64_t position, std::span<int64_t> values) {
    if (!file.mask) return;
    StampedFile::Reader reader(*file.mask->file);
    const std::string_view bytes = file.mask->read(reader, position, std::ssize(values));
    IntegerType().decode(parts_->checked_mask(*file.mask, position, bytes), values);
  });
}

bool Tokens::has_mask() const {
  return std::ranges::any_of(parts_->files, [](const TokenFile& file) { return file.mask.has_value(); });
}

RecordKind Tokens::record_kind() const {
  RecordKind kind = RecordKind::Text;
  for (const TokenFile& file : parts_->files) kind = std::max(kind, file.records ? file.records->kind() : kind);
  return kind;
}

std::optional<std::filesystem::path> Tokens::file_without_index() const {
  const auto found = std::ranges::find_if(parts_->files, [](const TokenFile& file) { return !file.records; });
  return found == parts_->files.end() ? std::nullopt : std::optional(found->tokens.file->path());
}

std::vector<int64_t> Tokens::record_ends(Span span, std::optional<int32_t> separator) const {
  std::vector<int64_t> ends;
  for (int64_t begin = span.begin; begin < span.end;) {
    const auto file_end = std::ranges::upper_bound(parts_->ends, begin);
    const TokenFile& file = parts_->files.at(file_end - parts_->ends.begin());
    const int64_t file_begin = *file_end - file.tokens.layout.size;
    const int64_t end = std::min(span.end, *file_end);
    if (file.records) {
      for (const int64_t own : file.records->ends_within({begin - file_begin, end - file_begin}))
        ends.push_back(file_begin + own);
    } else {
      std::vector<int64_t> tokens(end - begin);
      read(begin, tokens);
      for (int64_t position = begin; const int64_t token : tokens) {
        if (++position; token == separator) ends.push_back(position);
      }
    }
    begin = end;
  }
  return ends;
}

Tokens::Digest Tokens::digest() const {
  detail::ProgressBar bar("checking tokens", size());
  BlockChecksum checksum;
  uint64_t largest = 0;
  int64_t done = 0;
  for (const TokenFile& file : parts_->files) {
    StampedFile::Reader token_reader(*file.tokens.file);
    std::optional<StampedFile::Reader> mask_reader;
    if (file.mask) mask_reader.emplace(*file.mask->file);
    for (int64_t at = 0; at < file.tokens.layout.size;) {
      const int64_t count = std::min(checksum.room(), file.tokens.layout.size - at);
      const std::string_view tokens = file.tokens.read(token_reader, at, count);
      const uint64_t largest_here = parts_->check_tokens(file.tokens, at, tokens);
      const std::string mask =
          file.mask ? parts_->checked_mask(*file.mask, at, file.mask->read(*mask_reader, at, count)) : "";
      checksum.add(file.tokens.layout.type, tokens, largest_here, mask);
      largest = std::max(largest, largest_here);
      at += count;
      bar.show(done += count);
    }
  }
  return {checksum.finish(), static_cast<int64_t>(largest)};
}

}  // namespace braid::data
