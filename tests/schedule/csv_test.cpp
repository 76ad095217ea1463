#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include "support/files.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <random>
#include <string>

namespace braid::schedule {
namespace {

using test::throws;

constexpr std::string_view kCleanCsv = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n";

auto parsing(const char* csv) {
  return [csv] { parse_csv(csv, "my.csv"); };
}

TEST(Csv, RoundTrips) {
  for (const std::string& name : names()) {
    const Schedule schedule = compile(generate(name, {3, 11}));
    EXPECT_EQ(parse_csv(to_csv(schedule), name), schedule);
  }
}

TEST(Csv, ReadsTextAsPeopleSaveIt) {
  for (const char* text : {
           "0F0,0F1,,,0B0,0B1\n,1F0,1B0,1F1,1B1,",
           "\uFEFF0F0,0F1,0B0,0B1\r\n1F0,1B0,1F1,1B1\r\n",
           "\n0f0; 0f1 ;0b0;0b1  \n;;;\n\n1F0\t1B0\t1F1\t1B1\xC2\xA0\n\n",
           "\"0F0\",\"0F1\",\"\",\"0B0\",\"0B1\"\n1F0,1B0,1F1,1B1",
           "sep=|\r\n0F0|0F1|0B0|0B1\r\n1F0|1B0|1F1|1B1\r\n",
           "0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0;1B0;\"( 1F1; 1B1 )overlap_f_b\"",
       }) {
    EXPECT_EQ(to_csv(parse_csv(text, "test")), kCleanCsv) << text;
  }
}

TEST(Csv, ReadsUtf16FromAnyPath) {
  const test::TempFolder folder;
  std::string bytes = "\xFF\xFE";
  for (const char letter : kCleanCsv) bytes += {letter, '\0'};
  braid::detail::write_file(folder / "mon café.csv", bytes);
  EXPECT_EQ(to_csv(read_csv(folder / "mon café.csv")), kCleanCsv);
  EXPECT_THAT([&] { read_csv(folder / "absent.csv"); }, throws("absent.csv"));
}

TEST(Csv, NamesTheLineAndColumnOfABadCell) {
  EXPECT_THAT(parsing("0F0\n\n1F0,1SEND_G0"), throws("my.csv:3:5:", "1SEND_G0", "did you mean 'SEND_F'"));
  EXPECT_THAT(parsing("rank,step\n0F0"), throws("my.csv:1:1:", "no header"));
  EXPECT_THAT(parsing("0,1,2\n0F0"), throws("my.csv:1:1:", "not an action"));
  EXPECT_THAT(parsing("0F0,0F1x"), throws("my.csv:1:5:", "0F1x"));
  EXPECT_THAT(parsing("0F0,(0F1;0B0"), throws("my.csv:1:5:", "not closed"));
  EXPECT_THAT(parsing("(0F0;0B0)BOTH"), throws("my.csv:1:9:", "OVERLAP_F_B"));
  EXPECT_THAT(parsing(" \n,,\n"), throws("my.csv: ", "no compute actions"));
}

TEST(Csv, NamesThePlaceOfWhatTheCheckerRefuses) {
  EXPECT_THAT(parsing("0F0\n\n,1F0, 1F0"), throws("my.csv:3:7: rank 1: 1F0 is repeated"));
  EXPECT_THAT(parsing("0F0,0B0\n\n1F0"), throws("my.csv:3: rank 1: 1B0 is missing"));
}

TEST(Csv, RefusesWhatIsBeyondTheLimits) {
  EXPECT_THAT(parsing("0F99999999999"), throws("too large a number"));
  EXPECT_THAT(parsing("0F2147483647"), throws("beyond the limits"));
  EXPECT_THAT(parsing("2147483647F0"), throws("beyond the limits"));

  const test::TempFolder folder;
  braid::detail::write_file(folder / "huge.csv", "");
  std::filesystem::resize_file(folder / "huge.csv", (256 << 20) + 1);
  EXPECT_THAT([&] { read_csv(folder / "huge.csv"); }, throws("huge.csv", "256 MiB"));
}

TEST(Csv, DamagedTextIsRefusedOrStillRuns) {
  const std::string valid = to_csv(compile(generate("V-Half", {2, 2})));
  constexpr std::string_view kLetters = "0129FBIW_,;()\" \n\xC2\xFF";
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = valid;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      const size_t at = random() % text.size();
      const size_t removed = random() % 3;
      text.replace(at, removed, 1, kLetters[random() % kLetters.size()]);
    }
    try {
      const Schedule schedule = parse_csv(text, "my.csv");
      EXPECT_NO_THROW(compile(schedule)) << text;
    } catch (const UsageError& error) {
      EXPECT_THAT(error.what(), ::testing::StartsWith("my.csv:"));
    }
  }
}

}  // namespace
}  // namespace braid::schedule
