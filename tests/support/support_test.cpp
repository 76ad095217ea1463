#include "support/arena.h"
#include "support/choices.h"
#include "support/files.h"
#include "support/slurm.h"
#include "support/unicode.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"

#include <cstring>
#include <map>
#include <random>

namespace braid::detail {
namespace {

using namespace std::string_view_literals;

TEST(Choices, MatchInAnyLetterCase) { EXPECT_EQ(choose("schedule", "1f1b", {"GPipe", "1F1B"}), 1); }

TEST(Choices, AMissNamesTheNearest) {
  EXPECT_THAT([] { choose("schedule", "gpip", {"1F1B", "GPipe"}); },
              test::throws("unknown schedule 'gpip'", "did you mean 'GPipe'?", "1F1B, GPipe"));
  EXPECT_EQ(suggest("yes", {"true", "false"}), "the choices are true, false");
}

TEST(Files, TextIsTheSameHoweverItWasSaved) {
  const test::TempFolder folder;
  for (const auto bytes : {"é\n😀"sv, "\xEF\xBB\xBFé\r\n😀"sv, "é\r😀"sv, "\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE"sv,
                           "\xFE\xFF\0\xE9\0\n\xD8\x3D\xDE\0"sv}) {
    write_file(folder / "text", bytes);
    EXPECT_EQ(read_text(folder / "text"), "é\n😀");
  }
}

TEST(TextDecoder, GivesTheSameTextInBlocksOfAnySize) {
  for (const auto& [bytes, expected] : {
           std::pair("\xFF\xFE\xE9\0\x3D\xD8\0\xDE"sv, "é😀"sv),
           {"\xFE\xFF\0a\xD8\x3D\0z\xDE\0"sv, "a\xFFz\xFF"sv},  // Halves of surrogate pairs.
           {"\xEF\xBB\xBF\xEF\xBB\xBFz"sv, "\xEF\xBB\xBFz"sv},  // Only the first mark is dropped.
           {"+/v8 \xFF"sv, "+/v8 \xFF"sv},                      // The mark of UTF-7 is plain text.
           {"\xEF"sv, "\xEF"sv},
       }) {
    for (size_t block = 1; block <= bytes.size(); ++block) {
      TextDecoder decoder;
      std::string text;
      for (size_t at = 0; at < bytes.size(); at += block) decoder.decode(bytes.substr(at, block), false, text);
      decoder.decode("", true, text);
      EXPECT_EQ(text, expected) << block;
      EXPECT_FALSE(decoder.is_cut_short());
    }
  }
  TextDecoder decoder;
  std::string text;
  decoder.decode("\xFF\xFEz", true, text);
  EXPECT_TRUE(decoder.is_cut_short());
}

TEST(Files, ErrorsNameTheFileAndTheCause) {
  const test::TempFolder folder;
  EXPECT_THAT([&] { read_file(folder / "absent"); }, test::throws("absent", "No such file"));
  EXPECT_THAT([&] { read_file(folder.path()); }, test::throws("Is a directory"));
  EXPECT_THAT([&] { write_file(folder / "no" / "file", ""); }, test::throws("no/file", "No such file"));
}

TEST(Slurm, AListOfHostsIsExpanded) {
  using ::testing::ElementsAre;
  EXPECT_THAT(expand_slurm_hosts("node7"), ElementsAre("node7"));
  EXPECT_THAT(expand_slurm_hosts("a-1,b"), ElementsAre("a-1", "b"));
  EXPECT_THAT(expand_slurm_hosts("gpu[009-010,012],other[9-10]"),
              ElementsAre("gpu009", "gpu010", "gpu012", "other9", "other10"));
  EXPECT_THAT(expand_slurm_hosts("r[2,4]-n[10-11]"), ElementsAre("r2-n10", "r2-n11", "r4-n10", "r4-n11"));
}

TEST(Arena, BlocksNeverOverlapAndARepeatedStepTakesNothingNew) {
  braid::detail::Arena arena;
  std::vector<size_t> extents;
  for (int step = 0; step < 3; ++step) {
    std::mt19937 random(0);
    std::map<char*, size_t> live;
    for (int i = 0; i < 2000; ++i) {
      const size_t bytes = 1 + (random() % 100'000);
      const auto block = live.emplace(static_cast<char*>(arena.allocate(bytes)), bytes).first;
      std::memset(block->first, 1, bytes);
      ASSERT_TRUE(std::next(block) == live.end() || block->first + bytes <= std::next(block)->first);
      ASSERT_TRUE(block == live.begin() || std::prev(block)->first + std::prev(block)->second <= block->first);
      if (live.size() < 50) continue;
      ASSERT_TRUE(arena.release(live.extract(std::next(live.begin(), random() % live.size())).key()));
    }
    for (const auto& [start, bytes] : live) arena.release(start);
    extents.push_back(arena.extent());
  }
  EXPECT_LT(extents[0], 50U * 100'000);
  EXPECT_EQ(extents[2], extents[0]);
  EXPECT_FALSE(arena.release(&arena));
}

}  // namespace
}  // namespace braid::detail
