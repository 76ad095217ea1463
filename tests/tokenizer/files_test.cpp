#include "support/files.h"

#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/word_patterns.h"

#include <nlohmann/json.hpp>

#include <set>
#include <thread>

namespace braid {
namespace {

using nlohmann::json;
using test::throws;
using ::testing::ElementsAre;

/// The bytes, the merge of "ab" as 256, and the added tokens <s> and </s> as 257 and 258.
json definition() {
  json tokenizer = json::parse(byte_tokenizer_files().at(kTokenizerFile));
  tokenizer["model"]["vocab"]["ab"] = 256;
  tokenizer["model"]["merges"] = {"a b"};
  tokenizer["added_tokens"] = json::parse(R"([{"id": 257, "content": "<s>"}, {"id": 258, "content": "</s>"}])");
  return tokenizer;
}

/// The files of `definition` after a JSON merge patch.
TokenizerFiles patched(const char* patch = "{}", const char* settings = "{}") {
  json tokenizer = definition();
  tokenizer.merge_patch(json::parse(patch));
  return {{kTokenizerFile, tokenizer.dump()}, {"tokenizer_config.json", settings}};
}

TEST(TokenizerDigest, IgnoresHowATokenizerIsWritten) {
  const std::string digest = tokenizer_digest(patched());
  EXPECT_EQ(tokenizer_digest({{kTokenizerFile, definition().dump(4)}}), digest);
  EXPECT_EQ(tokenizer_digest(for_transformers(patched())), digest);
  for (const char* patch : {
           R"({"model": {"merges": [["a", "b"]], "type": null, "fuse_unk": false, "end_of_word_suffix": ""}})",
           R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel", "use_regex": false}]}})",
           R"({"post_processor": {"type": "ByteLevel"}, "decoder": null, "truncation": {"max_length": 3}})",
       }) {
    EXPECT_EQ(tokenizer_digest(patched(patch)), digest) << patch;
  }
}

TEST(TokenizerDigest, ChangesWithAnythingThatChangesIds) {
  std::set<std::string> digests = {tokenizer_digest(patched()),
                                   tokenizer_digest(with_begin_of_text(patched("{}", R"({"bos_token": "<s>"})")))};
  EXPECT_EQ(digests.size(), 2);
  for (const char* patch : {
           R"({"model": {"merges": []}})",
           R"({"model": {"vocab": {"a": 98, "b": 97}}})",
           R"({"pre_tokenizer": {"use_regex": null}})",
           R"({"added_tokens": [{"id": 257, "content": "<s>", "lstrip": true}, {"id": 258, "content": "</s>"}]})",
           R"({"normalizer": {"type": "Lowercase"}})",
           R"({"model": {"type": "Unigram", "vocab": [["a", -1.5], ["<s>", 0]], "merges": null}})",
       }) {
    EXPECT_TRUE(digests.insert(tokenizer_digest(patched(patch))).second) << patch;
  }
}

TEST(TokenizerFiles, SurviveJsonByteForByte) {
  const TokenizerFiles files = {{"tokenizer.model", std::string("\xFF\0a\x80", 4)},
                                {"additional_chat_templates/tools.jinja", "é\n"},
                                {"merges.txt", ""}};
  EXPECT_EQ(tokenizer_files_from_json(to_json(files), "saved"), files);
  EXPECT_THAT([] { tokenizer_files_from_json(R"({"../a.jinja": ""})", "saved"); }, throws("saved", "../a.jinja"));
  EXPECT_THAT([] { tokenizer_files_from_json(R"({"merges.txt": {"hex": "abc"}})", "saved"); }, throws("damaged"));
}

TEST(TokenizerFiles, ABrokenCompanionIsNamed) {
  for (const auto& [name, text] :
       {std::pair("added_tokens.json", R"({"a": "b"})"), std::pair("special_tokens_map.json", R"({"eos_token": {}})"),
        std::pair("tokenizer_config.json", R"({"added_tokens_decoder": {"x": 1}})"),
        std::pair("tokenizer_config.json", "{")}) {
    const test::TempFolder folder;
    detail::write_file(folder / kTokenizerFile, definition().dump());
    detail::write_file(folder / name, text);
    EXPECT_THAT([&] { read_tokenizer_files(folder.path()); }, throws((folder / name).string()));
  }
}

json exported_settings(const TokenizerFiles& files, json& model_config) {
  return json::parse(for_transformers(files, &model_config).at("tokenizer_config.json"));
}

TEST(ForTransformers, NamesTheClassWhereEachReaderLooksForIt) {
  const TokenizerFiles files = patched(R"({"added_tokens": [{"id": 257, "content": "<|endoftext|>"}]})");
  json llama = {{"model_type", "llama"}};
  EXPECT_EQ(exported_settings(files, llama)["tokenizer_class"], "PreTrainedTokenizerFast");
  json phi = {{"model_type", "phi3"}};
  EXPECT_EQ(exported_settings(files, phi)["tokenizer_class"], "GPT2Tokenizer");

  json qwen = {{"model_type", "qwen2"}};
  json own = json::parse(files.at(kTokenizerFile));
  const json words = {{"type", "Split"}, {"pattern", {{"Regex", detail::kQwen2Pattern}}}, {"behavior", "Isolated"}};
  own["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {words, own["pre_tokenizer"]}}};
  own["normalizer"] = {{"type", "NFC"}};
  EXPECT_TRUE(exported_settings({{kTokenizerFile, own.dump()}}, qwen).contains("tokenizer_class"));
  EXPECT_FALSE(qwen.contains("tokenizer_class"));
  EXPECT_FALSE(exported_settings(files, qwen).contains("tokenizer_class"));
  EXPECT_EQ(qwen["tokenizer_class"], "PreTrainedTokenizerFast");
}

TEST(ForTransformers, WritesAListOfSpecialTokensAsVersion4ReadsIt) {
  json config = json::object();
  const json settings = exported_settings(patched("{}", R"({"extra_special_tokens": ["<s>"]})"), config);
  EXPECT_FALSE(settings.contains("extra_special_tokens"));
  EXPECT_EQ(settings["additional_special_tokens"], json::array({"<s>"}));
}

TEST(Tokenizer, KnowsABeginOfTextThatItDoesNotAdd) {
  EXPECT_EQ(Tokenizer(patched()).begin_of_text(), std::nullopt);
  const TokenizerFiles files = patched("{}", R"({"bos_token": {"content": "<s>"}, "add_bos_token": true})");
  EXPECT_EQ(Tokenizer(files).begin_of_text(), 257);
  EXPECT_THAT(Tokenizer(files).prefix(), ElementsAre());
  EXPECT_THAT(tokenizer_notices(files), ElementsAre(::testing::HasSubstr("data.add_bos")));
  EXPECT_THAT(Tokenizer(with_begin_of_text(with_begin_of_text(files))).prefix(), ElementsAre(257));
}

TEST(Tokenizer, CountsTheBytesThatItDropsButNotWhileLookingForACut) {
  const Tokenizer tokenizer(patched(R"({"model": {"vocab": {"x": null}}, "added_tokens": []})"));
  std::vector<int32_t> tokens;
  tokenizer.encode("xabx", tokens);
  tokenizer.encode("xabx", tokens);
  EXPECT_THAT(tokens, ElementsAre(256, 256));
  EXPECT_GT(tokenizer.last_safe_cut(std::string(1 << 18, 'x')), 0);
  EXPECT_EQ(tokenizer.dropped_bytes(), 4);
}

TEST(Tokenizer, GivesEachThreadCachesAndCountsOfItsOwn) {
  const Tokenizer shared(patched(R"({"model": {"vocab": {"x": null}}, "added_tokens": [],
                                     "pre_tokenizer": {"type": "ByteLevel", "use_regex": true}})"));
  const auto work = [&shared] {
    const Tokenizer own = shared.for_another_thread();
    for (int number = 0; number < 2000; ++number) {
      std::vector<int32_t> tokens;
      own.encode("xab" + std::to_string(number), tokens);
      ASSERT_EQ(tokens.size(), 1 + std::to_string(number).size());
    }
    EXPECT_EQ(own.dropped_bytes(), 2000);
  };
  const std::jthread other(work);
  work();
  EXPECT_EQ(shared.dropped_bytes(), 0);
}

}  // namespace
}  // namespace braid
