#include "data/counts.h"
#include "data/samples.h"
#include "data/token_writer.h"
#include "fixture.h"

#include <random>

namespace braid::data {
namespace {

using ::testing::ElementsAre;
constexpr int64_t kNone = Sample::kNoTarget;

/// A record's tokens are `prompt` that are not trained on, `answer` that are, and `tail` that are not.
struct Shape {
  int32_t prompt = 0;
  int32_t answer = 0;
  int32_t tail = 0;
};

class Packed : public Data {
 protected:
  /// Each token is its position in the corpus, so a sample shows where it comes from.
  Tokens corpus(const std::vector<Shape>& shapes) const {
    TokenWriter writer(folder / "corpus.npy", INT32_MAX, 0666);
    for (const Shape& shape : shapes) {
      for (const auto& [count, trained] : {std::pair(shape.prompt, false), {shape.answer, true}, {shape.tail, false}}) {
        std::vector<int32_t> tokens(count);
        std::iota(tokens.begin(), tokens.end(), writer.size());
        writer.append(tokens, trained);
      }
      writer.end_record(RecordKind::Pair);
    }
    writer.finish({});
    return {{folder / "corpus.npy"}, INT32_MAX};
  }

  static Records all_of(const Tokens& tokens) { return {tokens, {{0, tokens.size()}}}; }

  Samples packed(const Tokens& tokens, int64_t seq_len, std::optional<uint64_t> seed = {}) const {
    pack(all_of(tokens), seq_len, folder / "packing.npy");
    return {tokens, seq_len, {.shuffle_seed = seed, .packing = Packing(folder / "packing.npy")}};
  }
};

TEST_F(Packed, EachRecordHasItsOwnPositionsAndNoTargetInAnother) {
  const Sample sample = packed(corpus({{2, 2, 1}, {1, 2}}), 7).read(0);
  EXPECT_THAT(sample.inputs, ElementsAre(0, 1, 2, 5, 6, 0, 0));
  EXPECT_THAT(sample.targets, ElementsAre(kNone, 2, 3, 6, 7, kNone, kNone));
  EXPECT_THAT(sample.positions, ElementsAre(0, 1, 2, 0, 1, 0, 0));
  EXPECT_EQ(sample.padding, 2);
}

TEST_F(Packed, ALongRecordIsCutOrDroppedAndALongDocumentIsSplit) {
  const Tokens tokens = corpus({{2, 3, 9}, {3, 3}, {5, 1}, {4, 0}, {0, 10}});
  const Counts counts = Counts::of(all_of(tokens), 4, /*packed=*/true);
  EXPECT_THAT((std::array{counts.records, counts.cut, counts.too_long, counts.untrained, counts.split, counts.needed}),
              ElementsAre(5, 1, 1, 1, 1, 5));
  EXPECT_THAT((std::array{counts.tokens, counts.trained, counts.shortest, counts.median, counts.longest}),
              ElementsAre(40, 3 + 2 + 9, 4, 6, 14));
  const Samples samples = packed(tokens, 4);
  std::vector<int64_t> targets;
  for (int64_t i = 0; i < samples.per_epoch(); ++i) std::ranges::copy(samples.read(i).targets, back_inserter(targets));
  std::erase(targets, kNone);
  EXPECT_THAT(targets, ElementsAre(2, 3, 4, 17, 18, 31, 32, 33, 34, 35, 36, 37, 38, 39));
}

TEST_F(Packed, EachEpochTrainsOnEveryAnswerOnceAfterItsWholePrompt) {
  std::mt19937 random(5);
  for (const int count : {1, 7, 300, 9000}) {
    constexpr int32_t kLength = 64;
    std::vector<Shape> shapes(count);
    std::map<int64_t, int64_t> record_of_answer;  // The record's first token, by each token that is trained on.
    for (int64_t start = 0; Shape& shape : shapes) {
      const auto draw = [&] { return 1 + std::min(std::geometric_distribution(0.12)(random), (kLength / 2) - 1); };
      shape = {draw(), draw(), static_cast<int32_t>(random() % 2)};
      for (int32_t i = 0; i < shape.answer; ++i) record_of_answer[start + shape.prompt + i] = start;
      start += shape.prompt + shape.answer + shape.tail;
    }
    const Tokens tokens = corpus(shapes);
    const Samples samples = packed(tokens, kLength, random());

    std::map<int64_t, int64_t> found;
    int64_t padding = 0;
    for (int64_t cursor = samples.per_epoch(); cursor < 2 * samples.per_epoch(); ++cursor) {
      const Sample sample = samples.read(cursor);
      padding += sample.padding;
      for (int64_t i = 0; i < kLength; ++i) {
        if (sample.targets[i] == kNone) continue;
        ASSERT_EQ(sample.targets[i], sample.inputs[i] + 1);
        ASSERT_EQ(sample.inputs[i - sample.positions[i]], sample.inputs[i] - sample.positions[i]);
        ASSERT_TRUE(found.emplace(sample.targets[i], sample.inputs[i] - sample.positions[i]).second);
      }
    }
    EXPECT_EQ(found, record_of_answer);
    const Counts counts = Counts::of(all_of(tokens), kLength, /*packed=*/true);
    EXPECT_EQ(counts.trained, std::ssize(found));
    EXPECT_EQ(counts.positions + padding, samples.per_epoch() * kLength);
    EXPECT_TRUE(count < 300 || padding * 20 < counts.positions) << padding;
  }
}

TEST_F(Packed, ADocumentMaskBeginsASegmentAtEachDocumentAndAtEachHeldOutGap) {
  const Samples samples(corpus({{0, 3}, {0, 9}}), 4,
                        {.spans = std::vector<Span>{{0, 6}, {9, 12}}, .document_mask = true});
  EXPECT_THAT(samples.read(0).positions, ElementsAre(0, 1, 2, 0));
  EXPECT_THAT(samples.read(0).targets, ElementsAre(1, 2, kNone, 4));
  EXPECT_THAT(samples.read(1).positions, ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(samples.read(1).targets, ElementsAre(5, kNone, 10, 11));
}

TEST_F(Packed, InFilesWithoutAnIndexARecordEndsAfterTheSeparator) {
  const Tokens tokens({file("a.npy", npy("|u1", "4,", "ab.c")), file("b.npy", npy("|u1", "4,", "d..e"))}, 256);
  EXPECT_THAT(tokens.record_ends({0, 8}, '.'), ElementsAre(3, 6, 7));
  EXPECT_THAT(tokens.record_ends({3, 6}, '.'), ElementsAre(6));
}

TEST_F(Packed, ADamagedIndexIsRefused) {
  corpus({{1, 1}, {1, 1}, {1, 1}});
  std::string bytes = detail::read_file(folder / "corpus.npy");
  bytes[bytes.size() - 24] = 5;  // The first record now ends after the second.
  const Tokens tokens({file("corpus.npy", bytes)}, 256);
  EXPECT_THAT([&] { tokens.record_ends({0, 6}, {}); }, throws("corpus.npy", "ends of its records"));
}

}  // namespace
}  // namespace braid::data
