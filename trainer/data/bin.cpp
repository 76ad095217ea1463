#include "data/bin.h"

#include <algorithm>
#include <array>
#include <map>
#include <vector>

namespace braid::data {
namespace {

// The files of llm.c begin with 256 words: a date as the magic number, a version, a count, and mostly zeros.
constexpr int64_t kLlmcHeader = 1024;
constexpr int64_t kMagicOf16Bits = 20240520;
constexpr int64_t kMagicOf32Bits = 20240801;

void refuse_other_llmc_file(const StampedFile& file, std::string_view header, int64_t magic) {
  constexpr int64_t kMagicOfEvaluation = 20240522;
  const bool is_date = magic >= 2024'00'00 && magic < 2030'00'00;
  if (magic == kMagicOfEvaluation) {
    throw UsageError(
        "'{}' is an evaluation file of llm.c (magic number {}), which holds multiple-choice questions and not a "
        "sequence of tokens; give llm.c's train or val files",
        file.path().string(), magic);
  }
  if (is_date && header.size() == kLlmcHeader && header.find_first_not_of('\0', kLlmcHeader / 2) == std::string::npos) {
    throw UsageError(
        "'{}' has llm.c's header with the magic number {}, as its models and tokenizers have; its files of tokens have "
        "20240520 or 20240801",
        file.path().string(), magic);
  }
}

// Tokens of 32 or 64 bits, when read as 16-bit ones, alternate between their low halves and numbers near zero. No
// tokenised text does that.
void refuse_wider_tokens(const StampedFile& file) {
  constexpr int64_t kSample = 1 << 14;
  constexpr int64_t kFewestBytes = 32;
  if (file.size() % 4 != 0 || file.size() < kFewestBytes) return;
  std::array<int64_t, 2> largest{};
  for (const int64_t offset : {int64_t{0}, file.size() / 8 * 4}) {
    const std::string bytes = file.read(offset, kSample);
    std::vector<int64_t> halves(bytes.size() / 2);
    IntegerType{2}.decode(bytes, halves);
    for (size_t i = 0; i < halves.size(); ++i) largest.at(i % 2) = std::max(largest.at(i % 2), halves[i]);
  }
  const auto [high, low] = std::ranges::minmax(largest);
  if ((high > 0 || low == 0) && (high >= 16 || low < 256)) return;
  throw UsageError(
      "'{}' holds 32-bit or wider tokens, to judge by its values, but a .bin file without a header is read as 16-bit "
      "tokens; put Megatron's .idx file beside it, or convert it: numpy.save('tokens.npy', numpy.fromfile(path, "
      "dtype))",
      file.path().string());
}

}  // namespace

bool has_llmc_header(std::string_view start) {
  const int64_t magic = start.size() >= 12 ? IntegerType{4}.first(start) : 0;
  return magic == kMagicOf16Bits || magic == kMagicOf32Bits;
}

ArrayLayout parse_bin(const StampedFile& file, Rules rules) {
  const std::string header = file.read(0, kLlmcHeader);
  std::array<int64_t, 3> words{};
  if (header.size() >= 4 * words.size()) IntegerType{4}.decode(header, words);
  const auto [magic, version, count] = words;
  if (has_llmc_header(header)) {
    const ArrayLayout layout{{magic == kMagicOf16Bits ? 2U : 4U}, kLlmcHeader, count};
    if (layout.end() == file.size()) return layout;
    throw UsageError("'{}' has {} bytes, but its header says {} tokens, which take {}; is it cut short?",
                     file.path().string(), file.size(), count, layout.end());
  }
  if (rules == Rules::Current) {
    refuse_other_llmc_file(file, header, magic);
    refuse_wider_tokens(file);
  }
  if (file.size() % 2 != 0)
    throw UsageError("'{}' has an odd size, so it is no file of 16-bit tokens", file.path().string());
  return {{2}, 0, file.size() / 2};
}

// The index is a magic text, a version (8 bytes), the code of the tokens' type (1), the number of sequences (8) and of
// documents (8); then each sequence's length (4 bytes each), each sequence's offset (8), and the documents' bounds (8).
ArrayLayout parse_megatron(const StampedFile& file, const StampedFile& index) {
  constexpr std::string_view kMagic("MMIDIDX\0\0\1\0\0\0\0\0\0\0", 17);
  constexpr int64_t kHeader = 34;
  const std::map<int, IntegerType> types = {{1, {1}},       {2, {1, true}}, {3, {2, true}},
                                            {4, {4, true}}, {5, {8, true}}, {8, {2}}};
  const std::string header = index.read(0, kHeader);
  if (!header.starts_with(kMagic) || header.size() < kHeader) {
    throw UsageError("'{}' is not a Megatron index of the mmap kind (MMIDIDX, version 1); convert '{}' to a .npy file",
                     index.path().string(), file.path().string());
  }
  const int code = static_cast<uint8_t>(header[kMagic.size()]);
  if (!types.contains(code)) {
    throw UsageError("'{}' gives the dtype code {}, which is none of Megatron's integers; convert '{}' to a .npy file",
                     index.path().string(), code, file.path().string());
  }
  const IntegerType type = types.at(code);
  const auto width = static_cast<int64_t>(type.width);
  const int64_t sequences = IntegerType{8}.first(header.substr(kMagic.size() + 1));
  if (sequences < 0 || sequences > (index.size() - kHeader) / 12)
    throw UsageError("'{}' is cut short: it lists {} sequences", index.path().string(), sequences);

  const auto last = [&](int64_t end, size_t bytes) {
    return sequences == 0 ? 0 : IntegerType{bytes}.first(index.read(end - bytes, bytes));
  };
  const int64_t last_length = last(kHeader + (4 * sequences), 4);
  const int64_t last_offset = last(kHeader + (12 * sequences), 8);
  if (last_offset != file.size() - (last_length * width) || file.size() % width != 0) {
    throw UsageError("'{}' has {} bytes, but its index '{}' ends with {} tokens at byte {}; is it cut short?",
                     file.path().string(), file.size(), index.path().string(), last_length, last_offset);
  }
  return {type, 0, file.size() / width};
}

}  // namespace braid::data
