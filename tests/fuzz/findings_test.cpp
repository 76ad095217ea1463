// Inputs that have broken a parser.

#include <braid/checkpoint/checkpoint.h>

#include "data/trailer.h"
#include "download/answers.h"
#include "hub/adapters.h"
#include "tests/data/fixture.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

namespace braid::fuzz {
namespace {

using test::throws;

/// A call that gives `parts` to `parse`.
auto parsing(void (*parse)(std::string_view), const Parts& parts) {
  return [parse, input = join_parts(parts)] { parse(input); };
}

std::string repeated(std::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(Findings, ADamagedRecordOfAdaptersIsADamagedCheckpoint) {
  for (const char* record :
       {"{}", R"({"rank": 1e99, "base": {"seed": 0}})", R"({"rank": 1, "base": {"seed": 1e99}})"}) {
    const test::TempFolder folder;
    State state;
    state.add("a", at::ones({1})).annotate("trainer.lora", record);
    save_checkpoint(state, folder / "saved");
    EXPECT_THAT([&] { train::read_saved_adapters(folder / "saved", read_annotations(folder / "saved")); },
                throws<DamagedCheckpoint>("saved", "LoRA"));
  }
}

TEST(Findings, ATrailerCountsInWholeNumbers) {
  for (const char* fact : {R"("records": 1e20)", R"("records": 0.5)", R"("kind": 1e20)", R"("kind": 256)"}) {
    const std::string trailer =
        fmt::format("\nbraid trailer 1\n{{\"mask\": \"\", \"tokenizer\": \"\", \"files\": {{}}, {}}}\n", fact);
    EXPECT_THAT(parsing(parse_token_files, {{"x.npy", data::npy("|u1", "6,", "abcdef") + trailer}}),
                throws("x.npy", "damaged", "prepare it again"));
  }
}

TEST(Findings, ATokenizerCountsInWholeNumbers) {
  const std::string model = R"("model": {"vocab": {"a": 0}, "merges": []})";
  EXPECT_THAT(parsing(parse_tokenizer, {{kTokenizerFile, "{" + model + "}"}, {"added_tokens.json", R"({"b": 1e308})"}}),
              throws("added_tokens.json", "whole number", "1e+308"));
  const std::string strip = R"({"decoder": {"type": "Strip", "content": " ", "start": 1e308, "stop": 0}, )";
  EXPECT_THAT(parsing(parse_tokenizer, {{kTokenizerFile, strip + model + "}"}}),
              throws(kTokenizerFile, "whole number"));
}

TEST(Findings, ASmallVocabularyTakesLittleMemory) {
  const auto with_number = [](int number) {
    return parsing(parse_tokenizer,
                   {{kTokenizerFile, fmt::format(R"({{"model": {{"vocab": {{"a": {}}}, "merges": []}}}})", number)}});
  };
  EXPECT_NO_THROW(with_number(1000)());
  EXPECT_THAT(with_number(16'777'215), throws(kTokenizerFile, "16777215", "unused"));
}

TEST(Findings, AColumnWithoutANameIsNeverRead) {
  if (std::ranges::count(targets(), "tables", &Target::name) == 0) GTEST_SKIP() << "braid was built without Arrow";
  EXPECT_THAT(parsing(parse_corpus, {{"a.csv", "a;b;\n1;2\n"}, {"field", ""}}), throws("a.csv", "needs a header"));
}

// Trying every way to divide the folders among the stars would outlast the test's timeout.
TEST(Findings, APatternWithManyStarsIsMatchedQuickly) {
  const auto with_ending = [](std::string_view ending) {
    const std::string card = fmt::format("---\nconfigs:\n- data_files: '{}{}'\n---", repeated("**/", 60), ending);
    const auto& folder = write_parts({{"README.md", card}, {repeated("a/", 20) + "b.txt", "b"}, {"c.txt", "c"}});
    return data::find_inputs({folder}).inputs.size();
  };
  EXPECT_EQ(with_ending("b.txt"), 1);
  EXPECT_EQ(with_ending("none"), 2);
}

TEST(Findings, TheAliasesInACardAreBounded) {
  const std::string card =
      fmt::format("---\np: &p [{}]\nf: &f [{}]\nconfigs: [{}]\n---", repeated(std::string(999, 'a') + ',', 400),
                  repeated("{split: a, path: *p},", 400), repeated("{data_files: *f},", 400));
  EXPECT_THAT(parsing(parse_data_set, {{"README.md", card}, {"train.txt", "a"}}), throws("README.md", "16 MiB"));
}

TEST(Findings, ALineOfMetricsIsNotNestedDeeply) {
  const std::string line = R"({"a": )" + repeated("[", 200'000) + repeated("]", 200'000) + R"(, "b": 1, "step": 1})";
  EXPECT_THAT(parsing(parse_run, {{"metrics.jsonl", line}}), throws("metrics.jsonl:1", "32 levels"));
}

TEST(Findings, APathMayNameManyVariables) {
  EXPECT_NO_THROW(parsing(parse_environment, {{"HF_HOME", repeated("$RANK", 25'000)}})());
}

TEST(Findings, ATraceCountsInWholeNumbers) {
  const auto with_ids = [](const std::string& ids) {
    const std::string start = R"({"otherData": {"step": 1, "schedule": "0F0", "hosts": ["a"]}, "traceEvents": )";
    return parsing(parse_run,
                   {{"metrics.jsonl", ""}, {"traces/step-1.json", start + R"([{"ph": "X", )" + ids + "}]}"}});
  };
  EXPECT_THAT(with_ids(R"("pid": 1e20)"), throws("step-1.json", "whole number"));
  EXPECT_THAT(with_ids(R"("pid": -9223372036854775808)"), throws("step-1.json", "not one of braid's traces"));
  EXPECT_THAT(with_ids(R"("pid": 1, "tid": -9223372036854775808)"), throws("step-1.json", "has no name"));
}

TEST(Findings, ASizeBeyond63BitsIsNoSize) {
  const auto page = nlohmann::json::parse(R"([{"path": "a", "size": 18446744073709551615}])");
  EXPECT_EQ(download::files_in_tree(page).at(0).size, std::nullopt);
}

TEST(Findings, AFolderInTheCacheIsNoListOfFiles) {
  EXPECT_NO_THROW(parsing(parse_hub, {{"models--m/refs/main", "c"}, {"models--m/trees/c.json/a", ""}})());
}

TEST(Findings, ALetterBeyondAsciiIsNoWhiteSpaceInToml) {
  for (const char* job : {"job.seed = 1é", "job.output = données", "задание.seed = 1"})
    EXPECT_THAT(parsing(parse_job, {{"job.toml", job}}), throws("job.toml:1", "bad TOML"));
}

TEST(Findings, AListOfHostsIsBounded) {
  Parts variables = {{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}};
  for (const char* list : {"n[1-2000000000]", "n[1-2000000000][]", "n[1-2000000000][2-1]", "n[x]"}) {
    variables["SLURM_STEP_NODELIST"] = list;
    EXPECT_THAT(parsing(parse_environment, variables), throws(list, "set MASTER_ADDR"));
  }
  variables["MASTER_ADDR"] = "n1";
  EXPECT_NO_THROW(parsing(parse_environment, variables)());
}

}  // namespace
}  // namespace braid::fuzz
