// tokenizer.json and the files beside it, in a folder and as a checkpoint holds them.

#include "tokenizer/tokenizer.h"

#include "chat/chat.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

namespace braid::fuzz {
namespace {

constexpr const char* kSavedFiles = "saved";

constexpr const char* kByteLevel = R"({"added_tokens": [{"id": 6, "content": "<s>", "lstrip": true, "special": true}],
"normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
  {"type": "Split", "pattern": {"Regex": "\\p{L}+|\\s+"}, "behavior": "Isolated", "invert": false},
  {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]},
"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
  "special_tokens": {"<s>": {"ids": [6]}}},
"decoder": {"type": "ByteLevel"},
"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "abab": 3, "\u0120": 4, "1": 5},
  "merges": ["a b", "ab ab"], "ignore_merges": true}})";

constexpr const char* kSentencePiece = R"({"added_tokens": [{"id": 0, "content": "<unk>", "normalized": true}],
"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "_"},
  {"type": "Replace", "pattern": {"String": "1"}, "content": "2"}]},
"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": true},
"decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "_"}, "content": " "},
  {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
"model": {"type": "BPE", "vocab": {"<unk>": 0, "a": 1, "b": 2, "ab": 3, "_": 4, "<0xC3>": 5, "<0xA9>": 6},
  "merges": [["a", "b"]], "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true}})";

void encode_and_decode(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> tokens = tokenizer.prefix();
  tokenizer.last_safe_cut(text);
  tokenizer.encode(text, tokens);
  DecodeStream stream(tokenizer);
  for (const int32_t token : tokens) stream.add(token);
  stream.finish();
}

}  // namespace

void parse_tokenizer(std::string_view input) {
  const Parts parts = split_parts(input);
  const TokenizerFiles files = parts.contains(kSavedFiles) ? tokenizer_files_from_json(parts.at(kSavedFiles), "saved")
                                                           : read_tokenizer_files(write_parts(parts));
  // braid carries a tokenizer that it cannot run from a model's folder to an export.
  tokenizer_digest(files);
  tokenizer_notices(files);
  chat::template_digest(files);
  for_transformers(files);
  to_json(files);
  if (!files.contains(kTokenizerFile)) throw UsageError("no tokenizer.json");
  encode_and_decode(Tokenizer(files), parts.contains("text") ? parts.at("text") : "ab abab 12 <s> a\xC3\xA9");
  if (parts.contains("export")) with_begin_of_text(chat::with_end_of_turn(files));
}

Seeds tokenizer_seeds() {
  const std::string small = R"({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}})";
  return {join_parts({{kTokenizerFile, kByteLevel}}),
          join_parts({{kTokenizerFile, kSentencePiece}, {"text", "a b<unk>\xC3\xA9"}}),
          join_parts({{kTokenizerFile, small},
                      {"export", ""},
                      {"tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": true,
"bos_token": "<s>", "eos_token": {"content": "</s>", "rstrip": true}, "extra_special_tokens": {"x_token": "<x>"},
"added_tokens_decoder": {"2": {"content": "<s>", "special": true}}, "split_special_tokens": false, "legacy": false,
"chat_template": [{"name": "default", "template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"}]})"}}),
          join_parts({{"vocab.json", R"({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3})"},
                      {"merges.txt", "#version: 0.2\na b\n"},
                      {"added_tokens.json", R"({"<p>": 4})"},
                      {"special_tokens_map.json", R"({"pad_token": "<p>", "additional_special_tokens": ["<q>"]})"},
                      {"tokenizer_config.json", R"({"add_prefix_space": true, "add_eos_token": true})"},
                      {"chat_template.json", R"({"chat_template": "a"})"}}),
          join_parts({{kSavedFiles, to_json({{kTokenizerFile, small}, {"tokenizer.model", "\xFF"}})}})};
}

}  // namespace braid::fuzz
