// What `braid prepare` reads: text in its encodings and compressions, records, tables, and the folders of data sets.

#include "data/formats.h"
#include "data/prepare.h"
#include "data/stream.h"
#include "data/table_reader.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <zlib.h>

namespace braid::fuzz {
namespace {

constexpr std::string_view kZstdMagic = "\x28\xB5\x2F\xFD";

/// braid lets zstd allocate a window of 2 GiB, which a file of `zstd --long=31` needs. That is no finding.
void refuse_long_zstd_windows(std::string_view input) {
  constexpr uint8_t kSingleSegment = 0x20;
  constexpr uint8_t kLongSize = 0x80;
  constexpr uint8_t kWindowOf16MiB = 0x70;
  for (size_t at = 0;
       (at = input.find(kZstdMagic, at)) < input.size() && (at += kZstdMagic.size()) + 1 < input.size();) {
    const auto flags = static_cast<uint8_t>(input[at]);
    if ((flags & kSingleSegment) != 0 ? flags >= kLongSize : static_cast<uint8_t>(input[at + 1]) > kWindowOf16MiB)
      throw UsageError("a long window");
  }
}

/// Reads in blocks that are short enough to cut characters and frames. A text that is long only takes long.
void read_in_short_blocks(const std::filesystem::path& file) {
  constexpr size_t kBlock = 7;
  constexpr size_t kLongest = 1 << 15;
  data::TextStream stream(file, kBlock);
  for (std::string text; stream.read(text);) {
    if (text.size() > kLongest) throw UsageError("a long text");
  }
}

/// A frame with one block that is stored as it is. `text` has fewer than 256 bytes.
std::string in_zstd(std::string_view text) {
  const size_t block = (text.size() << 3) | 1;
  const std::string header = {0x20, static_cast<char>(text.size()), static_cast<char>(block),
                              static_cast<char>(block >> 8), 0};
  return fmt::format("{}{}{}", kZstdMagic, header, text);
}

std::string in_gzip(std::string text) {
  constexpr int kGzipWindow = MAX_WBITS + 16;
  std::string bytes(text.size() + 64, '\0');
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(text.data()),
                  .avail_in = static_cast<uInt>(text.size()),
                  .next_out = reinterpret_cast<Bytef*>(bytes.data()),
                  .avail_out = static_cast<uInt>(bytes.size())};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kGzipWindow, MAX_MEM_LEVEL, Z_DEFAULT_STRATEGY);
  deflate(&stream, Z_FINISH);
  deflateEnd(&stream);
  return bytes.substr(0, stream.total_out);
}

/// The ASCII `text`, and then a character that takes a surrogate pair.
std::string in_utf16(std::string_view text) {
  std::string bytes = "\xFF\xFE";
  for (const char letter : text) bytes += {letter, '\0'};
  return bytes + "\x3D\xD8\x01\xDE";
}

std::string one_file(const std::string& name, const std::string& bytes) { return join_parts({{name, bytes}}); }

}  // namespace

void parse_corpus(std::string_view input) {
  static const Tokenizer bytes(byte_tokenizer_files());
  refuse_long_zstd_windows(input);
  Parts parts = split_parts(input);
  data::PrepareOptions options{.date = "2030-01-01", .threads = 1};
  if (parts.erase("original") > 0) options.rules = data::Rules::Original;
  if (parts.erase("chats") > 0)
    options.tokenizer_files["chat_template.jinja"] =
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}";
  if (const auto field = parts.extract("field")) options.fields.text = field.mapped();
  if (parts.empty()) throw UsageError("no file");
  const std::filesystem::path& folder = write_parts({*parts.begin()});
  const std::filesystem::path file = folder / parts.begin()->first;
  read_in_short_blocks(file);
  const data::Format format = data::format_of(file, options.rules);
  // Parquet and Arrow files are parsed by Apache Arrow alone.
  if (!format.kind || format.kind == data::Input::Kind::Parquet || format.kind == data::Input::Kind::Arrow)
    throw UsageError("{}", format.name);
  data::prepare({{file, *format.kind}}, bytes, options, folder / "tokens.npy");
}

Seeds record_seeds() {
  const std::string line = R"({"text": "a\ud83d\ude00", "ids": [1, 2.5e3, NaN, {"c": null}]})";
  return {one_file("a.jsonl", "\xEF\xBB\xBF" + line + ",\r\n\n" + line),
          one_file("a.json", R"([{"prompt": "a\"}", "completion": "b", "n": 99999999999999999999}, {"text": "c"}])"),
          one_file("a.json", "{\n  \"text\": \"a\"\n}\n{\n  \"text\": \"b\"\n}\n"),
          join_parts({{"a.jsonl", R"({"body": "a", "text": 1})"}, {"field", "body"}}),
          join_parts({{"a.jsonl", R"({"prompt": "", "completion": "b"})"}, {"original", ""}}),
          join_parts(
              {{"a.jsonl", R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],)"
                           R"( "tools": [{"n": 1e999}]})"},
               {"chats", ""}}),
          one_file("a.jsonl.zst", in_zstd(line + '\n') + in_zstd(line)),
          one_file("a.txt.gz", in_gzip("one ") + in_gzip("two")),
          one_file("a.txt", in_utf16("one\r\ntwo")),
          one_file("a.txt.zst", in_zstd(in_utf16("one")))};
}

Seeds table_seeds() {
  return {one_file("a.csv", "id,text\r\n1,\"a \"\"b\"\",\nc\"\r\n2,d\r\nid,text\r\n"),
          one_file("a.csv", "A title\n\nPrompt; Completion;\na; b;\n;;\n"),
          one_file("a.csv", "sep=|\nn|text\n1|a"),
          one_file("a.csv", "text\n\"\"\na, b\n"),
          one_file("a.tsv", in_utf16("prompt\tcompletion\na\tb")),
          join_parts(
              {{"a.tsv", "messages\tn\n[{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}]\t1\n"},
               {"chats", ""}}),
          join_parts({{"a.csv", "instruction,input,output\na,,b\n"}, {"chats", ""}})};
}

void parse_data_set(std::string_view input) {
  refuse_long_zstd_windows(input);
  const Parts parts = split_parts(input);
  const data::Split split = parts.contains(".validation") ? data::Split::Validation : data::Split::Train;
  data::find_inputs({write_parts(parts)}, {.split = split});
}

Seeds data_set_seeds() {
  const std::string card = R"(---
license: mit
configs:
- config_name: a
  data_dir: data
  data_files:
  - split: train_sft
    path: ["**/a-*.jsonl", "b.[jt]xt"]
  - {split: test, path: "c?.jsonl"}
- config_name: b
  data_files: "d/*"
---
Prose.)";
  Seeds seeds = {
      join_parts({{"README.md", card}, {"data/x/a-1.jsonl", "{}"}, {"data/c1.jsonl", "{}"}, {"d/e.txt", "a"}}),
      join_parts({{"README.md", "---\ntags: [a]\n---"}, {"train.txt", "a"}, {"dev-1.txt", "b"}, {".validation", ""}}),
      join_parts({{"train.bin", "aa"}, {"val.bin", "bb"}, {"meta.pkl", ""}})};
  if (!data::reads_tables()) return seeds;
  seeds.push_back(join_parts({{"dataset_dict.json", R"({"splits": ["train"]})"},
                              {"train/dataset_info.json", "{}"},
                              {"train/state.json", R"({"_data_files": [{"filename": "data-0.arrow"}]})"},
                              {"train/data-0.arrow", ""}}));
  seeds.push_back(
      join_parts({{"dataset_info.json", "{}"}, {"a-train-00000-of-00001.arrow", ""}, {"cache-1.arrow", ""}}));
  return seeds;
}

}  // namespace braid::fuzz
