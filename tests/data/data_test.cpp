#include "data/npy.h"
#include "data/samples.h"
#include "tests/data/fixture.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace braid::data {
namespace {

using namespace std::string_literals;
using test::throws;
using ::testing::ElementsAre;

std::vector<int64_t> decoded(const std::string& contents) {
  const ArrayLayout layout = parse_npy(contents, std::ssize(contents), "t.npy");
  std::vector<int64_t> values(layout.size);
  layout.type.decode(std::string_view(contents).substr(layout.offset), values);
  return values;
}

TEST(Npy, ReadsEveryWidthSignAndByteOrder) {
  EXPECT_THAT(decoded(npy("|u1", "2,", "\xFF\2")), ElementsAre(255, 2));
  EXPECT_THAT(decoded(npy("|i1", "2,", "\xFF\2")), ElementsAre(-1, 2));
  EXPECT_THAT(decoded(npy("<u2", "1,", "\1\xFF")), ElementsAre(0xFF01));
  EXPECT_THAT(decoded(npy(">u2", "1,", "\1\xFF")), ElementsAre(0x01FF));
  EXPECT_THAT(decoded(npy("<i4", "1,", "\xFE\xFF\xFF\xFF")), ElementsAre(-2));
  EXPECT_THAT(decoded(npy("<i8", "1,", "\1\0\0\0\1\0\0\0"s)), ElementsAre(0x100000001));
}

TEST(Npy, RefusesWhatIsNotAListOfIntegers) {
  EXPECT_THAT([] { decoded(npy("<f4", "1,", "abcd")); }, throws("t.npy", "<f4", "astype"));
  EXPECT_THAT([] { decoded(npy("|u1", "2, 2", "abcd")); }, throws("(2,2)", "ravel"));
  EXPECT_THAT([] { decoded(npy("<u2", "3,", "abcd")); }, throws("cut short", "2 of 3"));
  EXPECT_THAT([] { decoded("this is only text"); }, throws("not a .npy"));
}

TEST(Npy, ADamagedFileIsRefusedOrReadWithinItsBounds) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string contents = npy("<u2", "8,", std::string(16, 'x'));
    contents[random() % contents.size()] = static_cast<char>(random());
    if (trial % 3 == 0) contents.resize(random() % contents.size());
    try {
      const ArrayLayout layout = parse_npy(contents, std::ssize(contents), "t.npy");
      ASSERT_GT(layout.offset, 0);
      ASSERT_LE(layout.end(), std::ssize(contents));
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST_F(Data, TextIsTheSameHoweverItWasSaved) {
  for (const std::string& saved : {"a\n\xC3\xA9"s,
                                   "\xEF\xBB\xBF"
                                   "a\n\xC3\xA9"s,
                                   "\xFF\xFE"
                                   "a\0\n\0\xE9\0"s}) {
    EXPECT_EQ(text_of(text(saved)), "a\n\xC3\xA9");
  }
}

TEST_F(Data, AFolderIsItsVisibleTextInOrderOfName) {
  file("corpus/b.txt", "three");
  file("corpus/a/z.txt", "two ");
  file("corpus/a/empty", "");
  file("corpus/.git/config", "hidden");
  file("corpus/picture.png", "\x89PNG\0\0"s);
  EXPECT_EQ(text_of(bytes_of({file("first", "one "), folder / "corpus"})), "one two three");
  EXPECT_EQ(text_of(bytes_of({folder / "corpus/*.txt"})), "three");
  EXPECT_EQ(text_of(bytes_of({folder / "corp*/**/[bz].txt"})), "two three");
}

TEST_F(Data, UnfitFilesAreNamed) {
  EXPECT_THAT([&] { bytes_of({folder / "absent.txt"}); }, throws("absent.txt", "No such file"));
  EXPECT_THAT([&] { bytes_of({folder.path()}); }, throws("holds no text"));
  EXPECT_THAT([&] { bytes_of({folder / "*.txt"}); }, throws("matches no text"));
  EXPECT_THAT([&] { bytes_of({file("a.dat", "\1\0\2\0"s)}); }, throws("a.dat", "binary"));
  EXPECT_THAT([&] { bytes_of({file("a.jsonl", "\n{}")}); }, throws("a.jsonl:2", "'text'"));
  EXPECT_THAT([&] { Tokens({file("a.bin", "odd")}, 256); }, throws("a.bin", "odd size"));
  const auto array = file("blob", npy("|u1", "1,", "a"));
  EXPECT_THAT([&] { bytes_of({file("a.txt", "a"), array}); }, throws("a.txt", "blob", "one kind"));
}

TEST_F(Data, PromptsAreMaskedAndNothingElse) {
  const Tokens tokens = bytes_of({file("a.jsonl", R"({"text": "ab"}
                                                     {"prompt": "cd", "completion": "e"})")});
  EXPECT_EQ(text_of(tokens), "ab\ncde\n");
  std::vector<int64_t> mask(tokens.size());
  tokens.read_mask(0, mask);
  EXPECT_THAT(mask, ElementsAre(1, 1, 1, 0, 0, 1, 1));
  text("plain!!").read_mask(0, mask);
  EXPECT_THAT(mask, ::testing::Each(1));
}

TEST_F(Data, ATokenOutsideTheVocabularyIsReportedWithItsFileAndPosition) {
  const Tokens tokens({file("a.npy", npy("|i1", "2,", "\1\2")), file("b.npy", npy("|i1", "3,", "\3\x9\4"))}, 9);
  EXPECT_THAT([&] { tokens.digest(); }, throws("b.npy", "token 9 at position 1", "0 to 8"));
  EXPECT_THAT([&] { text_of(Tokens({file("c.npy", npy("|i1", "1,", "\x9C"))}, 9)); }, throws("token -100"));
}

TEST_F(Data, SamplesInOrderShareOneTokenAndStartAgainAtTheEnd) {
  const Samples samples(text("abcdefghijkl"), 3, {});
  std::string rows;
  for (const int64_t cursor : {1, 2, 3}) {
    const Sample sample = samples.read(cursor);
    rows.append(sample.inputs.begin(), sample.inputs.end()).append(sample.targets.begin(), sample.targets.end());
  }
  EXPECT_EQ(rows, "defefgghihijabcbcd");
  EXPECT_THAT([&] { Samples(text("abc"), 3, {}); }, throws("3 tokens", "4"));
}

TEST_F(Data, EachShuffledEpochHasEverySampleOnceInAnOrderOfItsOwn) {
  std::mt19937 random(2);
  for (const int64_t count : {1, 2, 3, 16, 17, 63, 64, 255, 1000}) {
    const Tokens tokens = text(std::string(count + 1, 'x'));
    const auto epoch = [&](uint64_t seed, int64_t number) {
      const Samples samples(tokens, 1, {.shuffle_seed = seed});
      std::vector<int64_t> order;
      for (int64_t i = 0; i < count; ++i) order.push_back(samples.index((number * count) + i));
      return order;
    };
    const uint64_t seed = random();
    std::vector<int64_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(epoch(seed, random()), all)) << count;
    if (count < 16) continue;
    EXPECT_NE(epoch(seed, 0), all);
    EXPECT_NE(epoch(seed, 0), epoch(seed, 1));
    EXPECT_NE(epoch(seed, 0), epoch(seed + 1, 0));
  }
}

}  // namespace
}  // namespace braid::data
