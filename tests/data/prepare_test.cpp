#include "tests/data/fixture.h"

#include <nlohmann/json.hpp>

#include <sys/stat.h>

namespace braid::data {
namespace {

using test::throws;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

using Preparing = Data;

TEST_F(Preparing, ReportsWhereEachInputEndsAndWhatItLeftOut) {
  const Prepared prepared =
      prepare_bytes({file("a.txt", "x,y"), file("b.jsonl", R"({"text": "ab", "url": 1})"), file("c", "")}, "t.npy");
  EXPECT_THAT(prepared.ends, ElementsAre(3, 6, 6));
  EXPECT_THAT(prepared.notices, ElementsAre(HasSubstr("not used: url")));
}

TEST_F(Preparing, AFieldThatIsSetIsUsedOrRefused) {
  const auto lines = file("a.jsonl", R"({"text": "t", "answer": "a"})");
  const auto pairs = file("b.jsonl", R"({"prompt": "p", "completion": "c"})");
  const PrepareOptions body{.fields = {.text = "body"}};
  EXPECT_THAT([&] { bytes_of({lines}, {{.completion = "reply"}}); }, throws("'reply'", "[answer]"));
  EXPECT_THAT([&] { bytes_of({lines}, {{.prompt = "question"}}); }, throws("'question'"));
  EXPECT_THAT([&] { bytes_of({lines}, {{.completion = "answer"}}); }, throws("a.jsonl:1", "'prompt' and 'answer'"));
  EXPECT_THAT([&] { bytes_of({pairs}, body); }, throws("'body'", "no line"));
  EXPECT_THAT([&] { bytes_of({file("a.txt", "t")}, body); }, throws("'body'", "a.txt", "plain text"));
  EXPECT_EQ(text_of(bytes_of({lines}, {{.prompt = "text", .completion = "answer"}})), "ta\n");
  EXPECT_EQ(text_of(bytes_of({folder / "a.txt"}, {.fields = body.fields, .require_fields = false})), "t");
  EXPECT_EQ(text_of(bytes_of({lines}, {.fields = {.completion = "answer"}, .rules = Rules::Original})), "t\n");
}

TEST_F(Preparing, AnOldRunKeepsTheTokensThatItHad) {
  nlohmann::json json = nlohmann::json::parse(byte_tokenizer_files().at(kTokenizerFile));
  json["model"]["vocab"]["ab"] = 256;
  json["model"]["merges"] = {"a b"};
  json["added_tokens"] = nlohmann::json::parse(R"([{"id": 257, "content": "<s>"}, {"id": 258, "content": "</s>"}])");
  json["post_processor"] = nlohmann::json::parse(R"({"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}], "special_tokens": {"<s>": {"ids": [257]}}})");
  const auto tokens_under = [&](Rules rules) {
    const auto path = file("a.jsonl", R"({"prompt": "<s>a", "completion": "b</s>"})");
    prepare(find_inputs({path}).inputs, Tokenizer({{kTokenizerFile, json.dump()}}), {.rules = rules}, folder / "t.npy");
    const Tokens tokens({folder / "t.npy"}, 259);
    return std::vector{values_of(tokens), mask_of(tokens)};
  };
  EXPECT_THAT(tokens_under(Rules::Current), ElementsAre(ElementsAre(257, 256, 258), ElementsAre(0, 1, 1)));
  EXPECT_THAT(tokens_under(Rules::Original),
              ElementsAre(ElementsAre(257, 257, 'a', 'b', 258, 258), ElementsAre(0, 0, 0, 1, 1, 1)));
}

TEST_F(Preparing, JsonLinesAreTheSameHoweverTheyWereSaved) {
  for (const char* between : {"\n", "\r\n", "\r", ",\n", " , \r\n\r\n", "\n\xEF\xBB\xBF"})
    EXPECT_EQ(text_of(bytes_of({file("a.jsonl", fmt::format(R"({{"text": "a"}}{}{{"text": "b"}})", between))})),
              "a\nb\n");
}

TEST_F(Preparing, ABrokenLineIsExplainedInPlainWords) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"text": "a", })", "trailing comma"},
      {R"({"text": "a\ud83d"})", "surrogate"},
      {R"({"text": "\ude00a"})", "surrogate"},
      {R"({"text": NaN})", "but is null"},
      {R"({"text": "a", "n": NaN, })", "trailing comma"},
      {R"({"text": "a", "n": nan})", "not valid JSON"},
      {"{\"text\": \"a\tb\"}", "control character"},
      {"{\"text\": \"\xE9\"}", "0xE9"},
      {R"({"text": "a"}{"text": "b"})", "second object"},
      {R"({"text": "a", "text": "b"})", "twice"},
      {R"({"text": null})", "but is null"},
      {R"([{"text": "a"}])", "JSON array"},
      {"{", "indented"},
      {"text", "begins \"text\""},
  };
  for (const auto& broken : cases) {
    const auto path = file("a.jsonl", "{\"text\": \"a\"}\r\n\n\r" + broken.first);
    EXPECT_THAT([&] { bytes_of({path}); }, throws("a.jsonl:4: ", broken.second));
  }
}

TEST_F(Preparing, NumbersThatJsonLacksDoNoHarmInOtherFields) {
  for (const char* number : {"NaN", "Infinity", "-Infinity", "1e999", "123456789012345678901234567890",
                             "-9223372036854775809", R"([1, {"a": NaN}])"}) {
    const std::string record = fmt::format(R"({{"n": {0}, "text": "NaN \" 1e999 \\", "m":{0}}})", number);
    EXPECT_EQ(text_of(bytes_of({file("a.jsonl", record), file("a.json", "[" + record + "]")})),
              "NaN \" 1e999 \\\nNaN \" 1e999 \\\n");
  }
}

TEST_F(Preparing, AnOldRunReadsATableAsTextAndKnowsNoChats) {
  const auto alpaca = file("a.jsonl", R"({"instruction": "i", "output": "o", "text": "t"})");
  EXPECT_EQ(text_of(bytes_of({file("a.csv", "text\n\"a\""), alpaca}, {.rules = Rules::Original})), "text\n\"a\"t\n");
}

TEST_F(Preparing, TheOutputAndTheFirstErrorDoNotDependOnTheThreads) {
  std::string lines;
  std::string text;
  for (int i = 0; i < 60'000; ++i) {
    lines += fmt::format(R"({{"prompt": "p{0}", "completion": "c", "f{1}": 1}}{2})", i, 99 - (i / 1000), '\n');
    text += fmt::format("{:50}\n", i);
  }
  for (int i = 0; i < 300; ++i) file(fmt::format("small/{}", i), text.substr(51 * i, 2000));
  const std::vector paths = {file("a.jsonl", lines), folder / "small", file("big", text)};
  const auto with = [](int threads) { return PrepareOptions{.threads = threads}; };
  const Prepared alone = prepare_bytes(paths, "1.npy", with(1));
  const Prepared together = prepare_bytes(paths, "7.npy", with(7));
  EXPECT_EQ(together.ends, alone.ends);
  EXPECT_EQ(together.notices, alone.notices);
  EXPECT_TRUE(detail::read_file(folder / "7.npy") == detail::read_file(folder / "1.npy"));
  EXPECT_TRUE(detail::read_file(folder / "7.mask.npy") == detail::read_file(folder / "1.mask.npy"));

  // A later record is bad too, and so is the next file, which the reader meets before the first fault is committed.
  const std::vector bad = {file("b.jsonl", lines + "x\n" + lines.substr(0, 300'000) + "y"), file("c.json", "[")};
  for (const int threads : {1, 7})
    EXPECT_THAT([&] { prepare_bytes(bad, "bad.npy", with(threads)); }, throws("b.jsonl:60001: ", "\"x\""));
}

TEST_F(Preparing, TokensAreNoMoreReadableThanTheirNarrowestSource) {
  const mode_t usual = umask(022);
  const auto mode_from = [&](mode_t file_mode, mode_t folder_mode) {
    const auto secret = file("private/a.jsonl", R"({"prompt": "p", "completion": "c"})");
    chmod(secret.c_str(), file_mode);
    chmod(secret.parent_path().c_str(), folder_mode);
    const std::string output = fmt::format("{:o}-{:o}.npy", file_mode, folder_mode);
    prepare_bytes({file("public", "a"), secret}, output);
    EXPECT_EQ(status(folder / output).permissions(), status(mask_path(folder / output)).permissions());
    return static_cast<int>(status(folder / output).permissions());
  };
  EXPECT_EQ(mode_from(0644, 0755), 0644);
  EXPECT_EQ(mode_from(0640, 0755), 0640);
  EXPECT_EQ(mode_from(0600, 0755), 0600);
  EXPECT_EQ(mode_from(0644, 0700), 0600);
  umask(usual);
}

TEST_F(Preparing, NothingIsOverwrittenThatBraidDidNotMake) {
  const auto source = file("a.txt", "a");
  create_symlink(source, folder / "link.npy");
  EXPECT_THAT([&] { prepare_bytes({source}, "link.npy"); }, throws("overwrite the input", "a.txt"));

  const std::string own_mask = npy("|u1", "1,", "\1");
  prepare_bytes({source}, "t.npy");
  file("t.mask.npy", own_mask);
  EXPECT_THAT([&] { prepare_bytes({source}, "t.npy"); }, throws("t.mask.npy", "did not write"));
  EXPECT_EQ(detail::read_file(folder / "t.mask.npy"), own_mask);
}

}  // namespace
}  // namespace braid::data
