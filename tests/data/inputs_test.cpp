#include "data/table_reader.h"
#include "tests/data/fixture.h"

#include <fmt/ranges.h>

#include <sys/stat.h>

namespace braid::data {
namespace {

using namespace std::string_literals;
using test::throws;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Inputs : public Data {
 protected:
  std::vector<std::string> names(const std::string& path, const FindOptions& options = {}) const {
    std::vector<std::string> names;
    for (const Input& input : find_inputs({folder / path}, options).inputs)
      names.push_back(input.path.lexically_relative(folder.path()));
    return names;
  }
  std::string notices(const std::string& path) const {
    return fmt::format("{}", fmt::join(find_inputs({folder / path}).notices, "\n"));
  }
};

TEST_F(Inputs, EachKnowsThePathThatLedToIt) {
  file("b/1", "x");
  file("b/2", "x");
  const auto inputs = find_inputs({file("a", "x"), folder / "b", folder / "b/[2]"}).inputs;
  std::vector<size_t> sources;
  for (const Input& input : inputs) sources.push_back(input.source);
  EXPECT_THAT(sources, ElementsAre(0, 1, 1, 2));
}

TEST_F(Inputs, EverySkippedFileIsNamedWithItsReason) {
  file("c/a.txt", std::string(100, 'a'));
  file("c/.notes", "x");
  file("c/logo.png", "\x89PNG\0"s);
  file("c/extra.zip", "PK\3\4\0"s);
  file("c/lost.mask.npy", "x");
  create_symlink(folder / "absent", folder / "c/broken.txt");
  create_directory_symlink(".", folder / "c/loop");
  ASSERT_EQ(mkfifo((folder / "c/pipe").c_str(), 0600), 0);
  EXPECT_THAT(names("c"), ElementsAre("c/a.txt"));
  EXPECT_THAT(notices("c"), AllOf(HasSubstr(".notes', which is hidden"), HasSubstr("logo.png', which is a binary"),
                                  HasSubstr("extra.zip', which is a zip"), HasSubstr("lost.mask.npy', which is a mask"),
                                  HasSubstr("broken.txt', which is a broken"), HasSubstr("loop', which is a link"),
                                  HasSubstr("pipe', which is a pipe")));
  EXPECT_THAT(notices("c/*.txt"), AllOf(HasSubstr("broken.txt"), Not(HasSubstr("logo")), Not(HasSubstr(".notes"))));
  create_symlink("a.txt", folder / "c/again.txt");
  EXPECT_THAT(notices("c"), HasSubstr("again.txt' is the same file as"));
}

TEST_F(Inputs, NoticesOfAHugeFolderAreBounded) {
  file("c/a.txt", "a");
  for (int i = 0; i < 100; ++i) file(fmt::format("c/.{:03}", i), "");
  EXPECT_THAT(notices("c"), AllOf(HasSubstr(".039' and 60 more"), Not(HasSubstr(".040"))));
}

TEST_F(Inputs, FoldersAndPatternsLeaveOutBraidsOwnOutput) {
  file("c/a.txt", "a");
  file("c/run/tokens/t.npy", "x");
  const FindOptions options{[](const std::filesystem::path& path) { return path.filename() == "run"; }};
  EXPECT_THAT(names("c", options), ElementsAre("c/a.txt"));
  EXPECT_THAT(names("c/**", options), ElementsAre("c/a.txt"));
}

TEST_F(Inputs, DataInAFormatThatBraidLacksIsRefusedByName) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"a.avro", "Obj\1\0"s, "Avro"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {"a.txt.xz", "\xFD\x37zXZ\0"s, "xz"},
      {"a.jsonl.bz2", "BZh91AY&SY", "bzip2"},
      {"a.zip", "PK\3\4\0"s, "zip"},
      {"a.tar", std::string(257, '\0') + "ustar\0"s, "tar"},
      {"a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {"a.txt", "s\0o\0m\0e\0 \0t\0e\0x\0t\0"s, "UTF-16"},
      {"b.txt", "\xFF\xFE\0\0s\0\0\0"s, "UTF-32"},
  };
  for (const auto& test_case : cases) {
    const std::string path = "in-" + test_case[0] + "/" + test_case[0];
    file(path, test_case[1]);
    file("in-" + test_case[0] + "/notes.md", "n");
    EXPECT_THAT([&] { names(path); }, throws(path, test_case[2]));
    EXPECT_THAT([&] { names("in-" + test_case[0]); }, throws(path, test_case[2]));
  }
}

TEST_F(Inputs, ADataSetsFolderStandsForOneSplit) {
  file("hub/README.md", "# A data set");
  file("hub/LICENSE", "terms");
  for (const char* split : {"train", "validation", "test"}) file(fmt::format("hub/data/{}-00000.jsonl", split), "{}");
  EXPECT_THAT(names("hub"), ElementsAre("hub/data/train-00000.jsonl"));
  EXPECT_THAT(names("hub/", {.split = Split::Validation}), ElementsAre("hub/data/validation-00000.jsonl"));
  EXPECT_THAT(notices("hub"), AllOf(HasSubstr("README.md"), HasSubstr("test-00000"), HasSubstr("validation-00000")));
  EXPECT_EQ(names("hub", {.rules = Rules::Original}).size(), 5);

  file("card/README.md", "---\npretty_name: Verse\n---\n");
  file("card/notes.md", "n");
  file("card/poems.txt", "p");
  EXPECT_THAT(names("card"), ElementsAre("card/poems.txt"));
  file("card/README.md", "---\nconfigs:\n- data_files:\n  - split: test\n    path: gone/*\n---\n");
  EXPECT_THAT([&] { names("card"); }, throws("several splits"));

  file("parquet/README.md", std::string(1000, 'r'));
  file("parquet/data/train-00000-of-00001.parquet", "PAR1\0"s);
  if (reads_tables()) {
    EXPECT_THAT(names("parquet"), ElementsAre("parquet/data/train-00000-of-00001.parquet"));
  } else {
    EXPECT_THAT([&] { names("parquet"); }, throws("train-00000-of-00001.parquet", "Parquet", "without Apache Arrow"));
  }
  EXPECT_THAT([&] { names("parquet", {.split = Split::Validation}); }, throws("no validation split"));
  EXPECT_THAT(names("parquet", {.rules = Rules::Original}), ElementsAre("parquet/README.md"));
}

TEST_F(Inputs, ACardIsNeverData) {
  file("c/README.md", "---\nlicense: mit\n---\n");
  EXPECT_THAT([&] { names("c"); }, throws("no text", "card"));
  file("c/README.md", "---\nconfigs:\n- config_name: default\n---\n");
  EXPECT_THAT([&] { names("c"); }, throws("card", "none of its data"));
  file("c/data/train.pkl", "\x80\0"s);
  EXPECT_THAT([&] { names("c"); }, throws("no text", "train.pkl"));
  for (const char* name : {"c/training-data/train.md", "c/training-data/test.md", "c/dev-docs/train.md"})
    file(name, "d");
  EXPECT_THAT(names("c"), ElementsAre("c/dev-docs/train.md", "c/training-data/train.md"));
  for (const char* name : {"c/test/training-tips.txt", "c/train/dev-guide.txt", "c/train.sh"}) file(name, "d");
  EXPECT_THAT(names("c"), ElementsAre("c/train/dev-guide.txt"));
}

TEST_F(Inputs, ACardsDataFilesGiveTheSplits) {
  for (const char* name : {"c/a.txt", "c/b/1.txt", "c/train-holdout.txt", "c/extra.txt"}) file(name, "d");
  for (const char* train : {"  - split: train\n    path:\n    - a.txt\n    - \"b/**\"\n",
                            "  - path: ['./a.*', b/*]\r\n    split: train_sft\r\n"}) {
    file("c/README.md", "---\nconfigs:\n- config_name: default\n  data_files:\n"s + train +
                            "  - split: test\n    path: '*holdout*'\ntags:\n- extra.txt\n---\n");
    EXPECT_THAT(names("c"), ElementsAre("c/a.txt", "c/b/1.txt"));
    EXPECT_THAT(names("c", {.split = Split::Validation}), ElementsAre("c/train-holdout.txt"));
  }
}

TEST_F(Inputs, OfSeveralSplitsToTrainOnNoneIsChosenUnlessOneIsNamedTrain) {
  for (const char* name : {"c/a.txt", "c/b.txt"}) file(name, "d");
  const auto with_splits = [&](const char* first) {
    file("c/README.md", "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: "s + first +
                            ", path: a.txt}\n  - {split: train_gen, path: b.txt}\n---\n");
    return names("c");
  };
  EXPECT_THAT([&] { with_splits("train_sft"); }, throws("'train_sft' has", "'train_gen' has", "pattern"));
  EXPECT_THAT(with_splits("train"), ElementsAre("c/a.txt"));
}

TEST_F(Inputs, EveryFormOfDataFilesIsFollowedOrRefused) {
  for (const char* name : {"c/d/a_dev.txt", "c/d/e/b.txt", "c/other.txt"}) file(name, "d");
  const auto listing = [&](const std::string& configs) {
    file("c/README.md", "---\nconfigs:\n" + configs + "\n---\n");
    return names("c");
  };
  for (const char* configs : {"- data_files: d/**/*.txt  # all", "- {data_dir: d, data_files: ['*.txt', e/b.txt]}",
                              "- data_files: [{split: corpus, path: d/**}]",
                              "- data_files: '**'\n- data_files: [{split: test, path: other.txt}]"}) {
    EXPECT_THAT(listing(configs), ElementsAre("c/d/a_dev.txt", "c/d/e/b.txt")) << configs;
  }
  EXPECT_THAT([&] { listing("- data_files: {train: other.txt}"); }, throws("README.md", "data_files"));
}

TEST_F(Inputs, TheWidthOfBareTokensIsMentioned) {
  file("a.bin", "abcd");
  EXPECT_THAT(notices("a.bin"), HasSubstr("16-bit"));
}

TEST_F(Inputs, FilesThatAllNameTheirSplitNeedNoReadme) {
  for (const char* name : {"c/train.bin", "c/val.bin"}) file(name, "ab");
  EXPECT_THAT(names("c"), ElementsAre("c/train.bin"));
  EXPECT_THAT(names("c", {.split = Split::Validation}), ElementsAre("c/val.bin"));
  file("c/more.bin", "ab");
  EXPECT_EQ(names("c").size(), 3);
}

TEST_F(Inputs, JsonUnderAnotherNameIsMentioned) {
  for (const std::string mark : {"", "\xEF\xBB\xBF"}) {
    file("a.jsonl.1", mark + R"({"text": "a"})");
    EXPECT_THAT(notices("a.jsonl.1"), HasSubstr("read as plain text"));
  }
}

TEST_F(Inputs, WithoutACardAWordInSomeNamesIsNoSplit) {
  for (const char* name : {"c/README.md", "c/python-dev.jsonl", "c/training-manuals.jsonl", "c/web.jsonl"})
    file(name, "{}");
  EXPECT_THAT(names("c"), ElementsAre("c/python-dev.jsonl", "c/training-manuals.jsonl", "c/web.jsonl"));
}

TEST_F(Inputs, AFolderOfDocumentsWithAReadmeIsReadWhole) {
  for (const char* name : {"README.md", "training.md", "train.txt", "test/index.md"}) file("docs/"s + name, "d");
  EXPECT_EQ(names("docs").size(), 4);
  for (const char* name : {"README.md", "one.txt", "test.txt"}) file("notes/"s + name, "d");
  EXPECT_EQ(names("notes").size(), 3);
}

TEST_F(Inputs, MasksAndIndicesGoWithTheirTokens) {
  const auto mask = file("a.mask.npy", "x");
  const auto index = file("b.idx", "MMIDIDX\0\0"s);
  const Listing listing = find_inputs({mask, file("a.npy", "x"), file("b.bin", "xx"), index});
  EXPECT_EQ(listing.inputs.size(), 2);
  EXPECT_THAT(listing.notices, ::testing::IsEmpty());
  EXPECT_THAT(names("b"), ElementsAre("b.bin"));
  EXPECT_THAT([&] { find_inputs({mask}); }, throws("a.mask.npy", "is a mask"));
  EXPECT_THAT([&] { find_inputs({index}); }, throws("b.idx", "Megatron"));
}

}  // namespace
}  // namespace braid::data
