#include <braid/base/files.h>
#include <braid/tokenizer/files.h>
#include <braid/tokenizer/unicode.h>

#include <nlohmann/json.hpp>

namespace braid {
namespace {

// Without it, transformers would take the model's usual tokenizer class, which may not follow tokenizer.json.
constexpr const char* kPlainSettings = R"({"tokenizer_class": "PreTrainedTokenizerFast"})";

}  // namespace

TokenizerFiles read_tokenizer_files(const std::filesystem::path& path) {
  std::error_code reported_by_reading;
  const std::filesystem::path file = is_directory(path, reported_by_reading) ? path / kTokenizerFile : path;
  TokenizerFiles files = {{kTokenizerFile, detail::read_text(file)}, {"tokenizer_config.json", kPlainSettings}};
  if (file.filename() != kTokenizerFile) return files;
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"}) {
    if (exists(file.parent_path() / name)) files[name] = detail::read_text(file.parent_path() / name);
  }
  return files;
}

TokenizerFiles byte_tokenizer_files() {
  using Json = nlohmann::json;
  Json vocabulary;
  for (int byte = 0; byte < 256; ++byte)
    vocabulary[detail::spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json tokenizer = {{"version", "1.0"},
                          {"added_tokens", Json::array()},
                          {"normalizer", nullptr},
                          {"pre_tokenizer", byte_level},
                          {"post_processor", nullptr},
                          {"decoder", byte_level},
                          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  return {{kTokenizerFile, tokenizer.dump()}, {"tokenizer_config.json", kPlainSettings}};
}

}  // namespace braid
