#include <braid/base/checksum.h>
#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/data/inputs.h>
#include <braid/data/tokens.h>

#include <algorithm>
#include <array>

namespace braid::data {
namespace {

// llm.c's files begin with 256 words: a magic number, a version and the count. nanoGPT's are bare 16-bit tokens.
IntegerArray parse_bin(std::string_view contents, const std::string& file) {
  constexpr size_t kHeader = 1024;
  constexpr int64_t kMagicOf16Bits = 20240520;
  constexpr int64_t kMagicOf32Bits = 20240801;
  std::array<int64_t, 3> words{};
  if (contents.size() >= kHeader) IntegerArray{.bytes = contents, .width = 4}.slice(0, 3).decode(words);
  if (words[0] != kMagicOf16Bits && words[0] != kMagicOf32Bits) {
    if (contents.size() % 2 != 0) throw UsageError("'{}' has an odd size, so it is no file of 16-bit tokens", file);
    return {.bytes = contents, .width = 2};
  }
  const IntegerArray array{.bytes = contents.substr(kHeader), .width = words[0] == kMagicOf16Bits ? 2U : 4U};
  if (array.size() != words[2])
    throw UsageError("'{}' has {} tokens, but its header says {}; is it cut short?", file, array.size(), words[2]);
  return array;
}

}  // namespace

Tokens::Tokens(const std::vector<std::filesystem::path>& files, int64_t vocabulary, Rules /*rules*/)
    : vocabulary_(vocabulary) {
  if (files.empty()) throw UsageError("a corpus needs at least one file");
  const auto map = [](const std::filesystem::path& path) {
    const auto file = std::make_shared<const detail::MappedFile>(path);
    const bool is_bin = detail::lowercase(path.extension().string()) == ".bin" && !file->bytes().starts_with(kNpyMagic);
    return Mapped{file, is_bin ? parse_bin(file->bytes(), path.string()) : parse_npy(file->bytes(), path.string())};
  };
  for (const std::filesystem::path& path : files) {
    Part part{path, map(path)};
    if (exists(mask_path(path))) part.mask = map(mask_path(path));
    if (part.mask.file && part.mask.array.size() != part.tokens.array.size()) {
      throw UsageError("'{}' has {} tokens, but its mask '{}' has {}; prepare it again", path.string(),
                       part.tokens.array.size(), mask_path(path).string(), part.mask.array.size());
    }
    part.end = (parts_.empty() ? 0 : size()) + part.tokens.array.size();
    parts_.push_back(std::move(part));
  }
}

void Tokens::Mapped::read(int64_t start, std::span<int64_t> values) const {
  const IntegerArray slice = array.slice(start, std::ssize(values));
  slice.decode(values);
  file->release(slice.bytes);
}

template <typename Visit>
void Tokens::for_parts(int64_t start, std::span<int64_t> values, const Visit& visit) const {
  if (start < 0 || std::ssize(values) > size() - start) {
    throw Error("cannot read {} tokens from position {} of {}", values.size(), start, size());
  }
  while (!values.empty()) {
    const Part& part = *std::ranges::upper_bound(parts_, start, {}, &Part::end);
    const int64_t count = std::min<int64_t>(std::ssize(values), part.end - start);
    visit(part, start - part.end + part.tokens.array.size(), values.first(count));
    values = values.subspan(count);
    start += count;
  }
}

void Tokens::read(int64_t start, std::span<int64_t> tokens) const {
  for_parts(start, tokens, [this](const Part& part, int64_t position, std::span<int64_t> filled) {
    part.tokens.read(position, filled);
    const auto bad = std::ranges::find_if(filled, [this](int64_t token) { return token < 0 || token >= vocabulary_; });
    if (bad == filled.end()) return;
    throw UsageError("'{}' has the token {} at position {}, but the model's vocabulary runs from 0 to {}",
                     part.path.string(), *bad, position + (bad - filled.begin()), vocabulary_ - 1);
  });
}

void Tokens::read_mask(int64_t start, std::span<int64_t> mask) const {
  for_parts(start, mask, [](const Part& part, int64_t position, std::span<int64_t> filled) {
    part.mask.file ? part.mask.read(position, filled) : static_cast<void>(std::ranges::fill(filled, 1));
  });
}

int64_t Tokens::size() const { return parts_.back().end; }

std::vector<int64_t> Tokens::ends() const {
  std::vector<int64_t> ends;
  for (const Part& part : parts_) ends.push_back(part.end);
  return ends;
}

std::vector<std::filesystem::path> Tokens::files() const {
  std::vector<std::filesystem::path> files;
  for (const Part& part : parts_) {
    files.push_back(part.path);
    if (part.mask.file) files.push_back(mask_path(part.path));
  }
  return files;
}

TokenizerFiles Tokens::tokenizer() const { return {}; }

Tokens::Digest Tokens::digest() const {
  constexpr int64_t kBlock = 1 << 16;
  detail::Checksum checksum;
  Digest digest;
  std::vector<int64_t> block;
  for (int64_t start = 0; start < size(); start += kBlock) {
    block.resize(std::min(kBlock, size() - start));
    read(start, block);
    const int64_t largest = std::ranges::max(block);
    digest.largest = std::max(digest.largest, largest);
    const char width = largest < (1 << 8) ? 1 : largest < (1 << 16) ? 2 : 4;
    std::string bytes(1, width);
    for (const int64_t& token : block) bytes.append(reinterpret_cast<const char*>(&token), width);
    read_mask(start, block);
    bytes += static_cast<char>(std::ranges::count(block, 0) > 0);
    if (bytes.back() == 1) bytes.append(block.begin(), block.end());
    checksum.add(bytes);
  }
  digest.checksum = checksum.text();
  return digest;
}

}  // namespace braid::data
