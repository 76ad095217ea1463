#include "tests/fuzz/parsers.h"

#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/simulator.h>

#include "chat/chat.h"
#include "checkpoint/manifest.h"
#include "data/npy.h"
#include "data/record_parser.h"
#include "support/files.h"
#include "support/json.h"
#include "tests/helpers/temp_folder.h"
#include "tokenizer/tokenizer.h"

#include <array>

namespace braid::test {
namespace {

/// Has a checkpoint in "saved", and room for a file in "plain".
const TempFolder& workplace() {
  static const TempFolder folder;
  if (create_directory(folder / "plain")) {
    save_checkpoint(State().add("a", at::ones({2, 3})).add("b", at::ones({4}, at::kLong)), folder / "saved");
  }
  return folder;
}

void read_all(const std::filesystem::path& folder) {
  TensorStore store(folder);
  for (const auto& [name, described] : store.tensors()) {
    const at::Tensor tensor = store.whole(name);
    if (tensor.defined()) detail::checksum({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
}

void parse_safetensors(std::string_view bytes) {
  detail::write_file(workplace() / "plain" / "model.safetensors", bytes);
  read_all(workplace() / "plain");
}

void parse_npy(std::string_view bytes) {
  const data::ArrayLayout layout = data::parse_npy(bytes, std::ssize(bytes), "input");
  std::vector<int64_t> values(layout.size);
  layout.type.decode(bytes.substr(layout.offset), values);
}

void parse_record(std::string_view bytes) { data::RecordParser({}, data::Rules::Current).parse(bytes); }

// With its checksum mended, as whoever meant harm would have it.
void parse_manifest(std::string_view bytes) {
  nlohmann::json manifest = detail::parse_json_object(bytes, "input");
  manifest.erase("checksum");
  manifest["checksum"] = detail::checksum(manifest.dump());
  detail::write_file(workplace() / "saved" / detail::kManifestFile, manifest.dump());
  read_all(workplace() / "saved");
}

void parse_tokenizer(std::string_view bytes) {
  const Tokenizer tokenizer({{kTokenizerFile, std::string(bytes)}});
  std::vector<int32_t> tokens = tokenizer.prefix();
  tokenizer.encode("ab abab 12 <s> a\xC3\xA9", tokens);
  DecodeStream text(tokenizer);
  for (const int32_t token : tokens) text.add(token);
  text.finish();
}

void parse_schedule(std::string_view bytes) { schedule::simulate(schedule::parse_csv(bytes, "input")); }

constexpr const char* kValidChat = R"({"tools": "[{'name': 'f', 'n': 1}]", "messages": [
    {"role": "user", "content": [{"type": "text", "text": " a\u00e9 "}], "weight": 1},
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": [1.5, null]}"}}]},
    {"from": "observation", "value": "2"}, {"role": "assistant", "content": "<think>b</think>c", "weight": 0}]})";

constexpr const char* kValidTemplate = R"({%- macro f(x, n=2) %}{{ x|tojson(indent=n) ~ '%s' % 1.5 }}{% endmacro %}
{%- set ns = namespace(last=-1) %}{% set head | trim %} {{ tools|map('string')|join(',') }} {% endset %}{{ head }}
{%- for m in messages[::1] if m.role != 'x' %}{# a #}{% set ns.last = loop.index0 * 2 // 1 %}<{{ m['role'] }}>
  {%- if m.content is string %}{{ m.content.split('</think>')[-1].strip()[0:9] + "\x21" }}
  {%- elif m.tool_calls %}{% for k, v in m.tool_calls[0].function|dictsort %}{{ f({k: [v, (1,)]}) }}{% break %}{% endfor %}
  {%- endif %}{% generation %}<end>{% endgeneration %}
{%- endfor %}{{ '<assistant>' if add_generation_prompt else range(3)|select('odd')|list }})";

void encode_chat(std::string_view source, const nlohmann::ordered_json& record) {
  static const Tokenizer kBytes(byte_tokenizer_files());
  const chat::EncodedChat encoded =
      chat::Encoder({{"chat_template.jinja", std::string(source)}}, kBytes).encode(record);
  if (encoded.trained.size() != encoded.tokens.size()) throw std::logic_error("a chat's mask has the wrong length");
}

void parse_template(std::string_view bytes) { encode_chat(bytes, nlohmann::ordered_json::parse(kValidChat)); }

void parse_chat(std::string_view bytes) {
  encode_chat(kValidTemplate, nlohmann::ordered_json(detail::parse_json_object(bytes, "input")));
}

constexpr std::array kParsers = {parse_safetensors, parse_npy,    parse_manifest, parse_tokenizer,
                                 parse_schedule,    parse_record, parse_template, parse_chat};

std::string valid_tokenizer() {
  nlohmann::json json = nlohmann::json::parse(byte_tokenizer_files().at(kTokenizerFile));
  json["model"]["vocab"]["ab"] = 256;
  json["model"]["merges"] = {"a b"};
  json["added_tokens"] = nlohmann::json::parse(R"([{"id": 257, "content": "<s>", "lstrip": true}])");
  json["model"]["byte_fallback"] = true;
  json["normalizer"] = nlohmann::json::parse(R"({"type": "Sequence", "normalizers": [{"type": "NFC"},
      {"type": "Prepend", "prepend": "_"}, {"type": "Replace", "pattern": {"String": "1"}, "content": "2"}]})");
  json["decoder"] = nlohmann::json::parse(R"({"type": "Sequence", "decoders": [{"type": "ByteFallback"},
      {"type": "ByteLevel"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})");
  json["pre_tokenizer"] = nlohmann::json::parse(R"({"type": "Sequence", "pretokenizers": [
      {"type": "Split", "pattern": {"Regex": "\\p{L}+|\\s+"}, "behavior": "Isolated", "invert": false},
      {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": true},
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]})");
  json["post_processor"] = nlohmann::json::parse(R"({"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}], "special_tokens": {"<s>": {"ids": [257]}}})");
  return json.dump();
}

}  // namespace

bool parse_anything(std::string_view input) {
  if (input.empty()) return false;
  try {
    kParsers.at(static_cast<uint8_t>(input[0]) % kParsers.size())(input.substr(1));
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

std::vector<std::string> valid_inputs() {
  const std::filesystem::path file = workplace() / "valid";
  write_safetensors(file, {{"a", at::ones({2, 3})}, {"b", at::ones({0, 2}, at::kHalf)}},
                    {{"DCP_SHARDING_INFO", R"({"a": {"saved_offsets": [0, 0]}})"}});
  const std::string header = "{'descr': '<u2', 'fortran_order': False, 'shape': (3,), }";
  std::vector<std::string> inputs = {
      detail::read_file(file),
      fmt::format("{}\1{}{:c}{}{}aabbcc", data::kNpyMagic, '\0', header.size(), '\0', header),
      detail::read_file(workplace() / "saved" / detail::kManifestFile),
      valid_tokenizer(),
      "0UNSHARD,0F0,0SEND_F0,0RECV_B0,(0I0;0W0)OVERLAP_F_B\n1RECV_F0,1F0,1B0,1SEND_B0,1REDUCE_GRAD\n",
      R"({"prompt": "a\ud83d\ude00", "completion": "b", "ids": [1, 2.5e3, {"c": null}]})",
      kValidTemplate,
      kValidChat};
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i].insert(0, 1, static_cast<char>(i));
  return inputs;
}

}  // namespace braid::test
