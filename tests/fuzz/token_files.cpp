// Files of tokens: .npy with braid's trailer and mask, and the .bin and .idx files of llm.c, nanoGPT and Megatron.

#include "data/counts.h"
#include "data/npy.h"
#include "data/samples.h"
#include "data/trailer.h"
#include "tests/data/fixture.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

namespace braid::fuzz {

void parse_token_files(std::string_view input) {
  constexpr int64_t kVocabulary = 1 << 17;
  constexpr int64_t kSeqLen = 4;
  const Parts parts = split_parts(input);
  const data::Rules rules = parts.contains("original") ? data::Rules::Original : data::Rules::Current;
  const data::Tokens tokens({write_parts(parts) / (parts.contains("x.bin") ? "x.bin" : "x.npy")}, kVocabulary, rules);
  tokens.digest();
  tokens.tokenizer();
  const data::Records records{tokens, {{0, tokens.size()}}, /*separator=*/0};
  for (const bool packed : {false, true}) data::Counts::of(records, kSeqLen, packed);
  const data::Samples samples(tokens, kSeqLen, {.document_mask = true, .separator = 0});
  for (const int64_t cursor : {int64_t{0}, samples.per_epoch() - 1}) samples.read(cursor);
}

Seeds token_file_seeds() {
  using data::npy;
  using data::packed;
  using namespace std::string_literals;
  const std::vector<int64_t> values = {5, 6, 0, 700, 8, 9};
  const std::string mask = npy("|u1", "6,", packed(1, {0, 1, 1, 0, 1, 1}));
  const std::string trailer = data::Trailer::format("m", {{kTokenizerFile, "{}"}}, 2, data::RecordKind::Pair);
  std::string llmc = packed(4, {20240520, 1, 6});
  llmc.resize(1024);
  const std::string index = "MMIDIDX\0\0"s + packed(8, {1}) + '\4' + packed(8, {3, 3}) + packed(4, {1, 2, 3}) +
                            packed(8, {0, 4, 12}) + packed(8, {0, 2, 3});
  return {join_parts({{"x.npy", npy(">i8", "6,", std::string(48, '\0'))}}),
          join_parts({{"x.npy", npy("<i4", "6,", packed(4, values))}, {"x.mask.npy", mask}, {"original", ""}}),
          join_parts({{"x.npy", data::npy_header(2, 6) + packed(2, values) + trailer + packed(8, {3, 6})},
                      {"x.mask.npy", mask + data::Trailer::format("m", {})}}),
          join_parts({{"x.bin", packed(2, values)}}),
          join_parts({{"x.bin", llmc + packed(2, values)}}),
          join_parts({{"x.bin", packed(4, values)}, {"x.idx", index}})};
}

}  // namespace braid::fuzz
