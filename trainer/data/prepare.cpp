#include "data/prepare.h"

#include "data/documents.h"
#include "data/formats.h"
#include "data/json_lines.h"
#include "data/stream.h"
#include "support/permissions.h"
#include "support/progress_bar.h"
#include "support/stamp.h"

#include <algorithm>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

// Merging the bytes of one word takes about 50 bytes of memory for each, and holding other text takes about 5.
constexpr size_t kLongestWord = 16 << 20;
constexpr size_t kLongestPiece = 256 << 20;

bool is_table(const Input& input) {
  const std::string extension = content_extension(input.path);
  return extension == ".csv" || extension == ".tsv";
}

/// Where the first run of over `kLongestWord` bytes begins that is all white space or has none.
std::optional<size_t> find_long_word(std::string_view text) {
  const auto is_space = [](char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); };
  for (size_t start = 0, end = 0; text.size() - start > kLongestWord; start = end) {
    while (end < text.size() && is_space(text[end]) == is_space(text[start])) ++end;
    if (end - start > kLongestWord) return start;
  }
  return std::nullopt;
}

/// After the last line end. A "\r" at the very end may yet become "\r\n".
size_t after_last_line(std::string_view text) {
  if (text.ends_with('\r')) text.remove_suffix(1);
  return text.find_last_of("\r\n") + 1;
}

/// Removes and returns what comes before the first `separator`, and removes that too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

class Preparation {
 public:
  Preparation(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer, int64_t bytes)
      : tokenizer_(tokenizer),
        options_(options),
        writer_(writer),
        encoder_(tokenizer, options, writer),
        parser_(options.fields, options.rules),
        bar_("tokenising", bytes) {}

  void add(const Input& input, bool is_last) {
    file_ = input.path.string();
    line_ = 1;
    const detail::FileStamp before = detail::FileStamp::of(input.path);
    TextStream stream(input.path);
    input.kind == Input::Kind::Text ? add_text(stream, is_last) : add_lines(stream);
    const detail::FileStamp after = detail::FileStamp::of(input.path);
    if (after.size != before.size || after.modified_ns != before.modified_ns)
      throw Error("'{}' changed while it was being tokenised; start again when it is complete", file_);
    if (first_lossy_file_.empty() && encoder_.dropped_bytes() > 0) first_lossy_file_ = file_;
    bytes_done_ += stream.position();
    prepared_.ends.push_back(writer_.size());
  }

  Prepared finish() {
    if (!has_text_ || writer_.size() == 0)
      throw UsageError("there is no text in '{}'{}", file_, prepared_.ends.size() > 1 ? " or the files before it" : "");
    if (options_.require_fields && options_.rules == Rules::Current) parser_.check_fields_were_used();
    writer_.finish(options_.tokenizer_files);
    prepared_.tokens = writer_.size();
    prepared_.prompt_tokens = encoder_.prompt_tokens();
    prepared_.notices = parser_.notices();
    if (encoder_.dropped_bytes() > 0) {
      prepared_.notices.push_back(fmt::format(
          "the tokenizer's vocabulary lacks {} of the text's bytes, first in '{}'; they are left out, as the "
          "`tokenizers` package leaves them out",
          encoder_.dropped_bytes(), first_lossy_file_));
    }
    return prepared_;
  }

 private:
  // Hands `take` the text up to wherever `find_cut` allows, and at last the rest.
  template <typename FindCut, typename Take>
  void in_pieces(TextStream& stream, std::string_view piece_name, const FindCut& find_cut, const Take& take) {
    const size_t longest = options_.rules == Rules::Original ? SIZE_MAX : kLongestPiece;
    std::string text;
    // Text without a cut is searched again only when it has doubled.
    for (size_t searched = 0; stream.read(text);) {
      has_text_ = true;
      if (text.size() < 2 * searched && text.size() <= longest) continue;
      const size_t cut = find_cut(std::string_view(text));
      take(std::string_view(text).substr(0, cut));
      searched = text.erase(0, cut).size();
      if (searched > longest)
        refuse(fmt::format("{} is longer than the limit of {} MiB; divide it", piece_name, longest >> 20));
      bar_.show(bytes_done_ + stream.position());
    }
    take(text);
  }

  void add_text(TextStream& stream, bool is_last) {
    const auto skip_lines = [this](std::string_view text) { line_ += std::ranges::count(text, '\n'); };
    const auto check_words = [&](std::string_view text) {
      const std::optional<size_t> start = find_word_past_limit(text);
      if (!start) return;
      skip_lines(text.substr(0, *start));
      refuse_word();
    };
    TextPart part = TextPart::First;
    const auto find_cut = [&](std::string_view text) {
      check_words(text);
      return tokenizer_.last_safe_cut(text, part);
    };
    const auto take = [&](std::string_view text) {
      check_words(text);
      const std::optional<size_t> invalid = tokenizer_.first_invalid(text);
      skip_lines(text.substr(0, invalid.value_or(text.size())));
      if (invalid) {
        refuse(fmt::format("byte 0x{:02X} is not UTF-8; convert the file, for instance with iconv",
                           static_cast<uint8_t>(text[*invalid])));
      }
      encoder_.append(text, part);
      if (!text.empty()) part = TextPart::Later;
    };
    ++prepared_.documents;
    encoder_.begin();
    in_pieces(stream, "the text from here on, which the tokenizer cannot cut anywhere,", find_cut, take);
    encoder_.end(is_last ? DocumentEncoder::Ending::None : DocumentEncoder::Ending::EndOfText);
  }

  // A line ends with "\n", "\r\n" or "\r". JSON's strings hold none of these.
  void add_lines(TextStream& stream) {
    const auto take = [this](std::string_view text) {
      while (!text.empty()) {
        std::string_view lines = take_until(text, '\n');
        if (lines.empty()) ++line_;
        for (; !lines.empty(); ++line_) add_line(take_until(lines, '\r'));
      }
    };
    in_pieces(stream, "this line", after_last_line, take);
  }

  void add_line(std::string_view line) {
    if (line.find_first_not_of(" \t") == std::string_view::npos) return;
    Record record;
    try {
      record = parser_.parse(line);
    } catch (const UsageError& error) {
      refuse(error.what());
    }
    if (find_word_past_limit(record.text) || find_word_past_limit(record.prompt.value_or(""))) refuse_word();
    ++prepared_.documents;
    encoder_.begin();
    record.prompt ? encoder_.append_pair(*record.prompt, record.text) : encoder_.append(record.text);
    encoder_.end(DocumentEncoder::Ending::EndOfTextOrLine);
  }

  // A tokenizer that can cut a word anywhere, as that of the bytes can, needs no limit.
  std::optional<size_t> find_word_past_limit(std::string_view text) const {
    constexpr size_t kProbe = 1024;
    const std::optional<size_t> start = options_.rules == Rules::Original ? std::nullopt : find_long_word(text);
    return start && tokenizer_.last_safe_cut(text.substr(*start, kProbe)) == 0 ? start : std::nullopt;
  }

  [[noreturn]] void refuse_word() const {
    refuse(fmt::format("a word, or a run of white space, is longer than the limit of {} MiB; break it up or remove it",
                       kLongestWord >> 20));
  }

  [[noreturn]] void refuse(std::string_view reason) const { throw UsageError("{}:{}: {}", file_, line_, reason); }

  const Tokenizer& tokenizer_;
  const PrepareOptions& options_;
  TokenWriter& writer_;
  DocumentEncoder encoder_;
  RecordParser parser_;
  detail::ProgressBar bar_;
  Prepared prepared_;
  bool has_text_ = false;
  std::string file_;
  std::string first_lossy_file_;
  int64_t line_ = 0;
  int64_t bytes_done_ = 0;
};

// What can be refused before anything is read.
void check_inputs(const std::vector<Input>& inputs, const PrepareOptions& options, const fs::path& output) {
  if (is_directory(output)) throw UsageError("'{}' is a folder; name a .npy file to write", output.string());
  for (const Input& input : inputs) {
    if (input.kind == Input::Kind::Tokens)
      throw UsageError("'{}' holds tokens already; train on it as it is", input.path.string());
    std::error_code absent;
    if (equivalent(input.path, output, absent) || equivalent(input.path, mask_path(output), absent))
      throw UsageError("writing '{}' would overwrite the input '{}'", output.string(), input.path.string());
  }
  const JsonFields& fields = options.fields;
  if (!(fields.sets_text() || fields.sets_pair()) || options.rules == Rules::Original) return;
  const std::string& set = fields.sets_text()                     ? fields.text
                           : fields.prompt != JsonFields().prompt ? fields.prompt
                                                                  : fields.completion;
  if (const auto table = std::ranges::find_if(inputs, is_table); table != inputs.end()) {
    throw UsageError(
        "the field '{}' is asked for, but '{}' is CSV or TSV, whose columns braid cannot read; convert it to JSON "
        "Lines",
        set, table->path.string());
  }
  // A plain text is what the field "text" stands for.
  const bool needs_lines = fields.text != JsonFields().text || fields.sets_pair();
  if (needs_lines && options.require_fields && std::ranges::count(inputs, Input::Kind::JsonLines, &Input::kind) == 0) {
    throw UsageError(
        "the field '{}' is asked for, but '{}' is read as plain text, and so is every input; the name of a file of "
        "JSON Lines ends in .jsonl, .ndjson or .json",
        set, inputs.front().path.string());
  }
}

}  // namespace

Prepared prepare(const std::vector<Input>& inputs, const Tokenizer& tokenizer, const PrepareOptions& options,
                 const fs::path& output) {
  if (inputs.empty()) throw UsageError("a corpus needs at least one file");
  check_inputs(inputs, options, output);
  int64_t bytes = 0;
  std::vector<fs::path> sources;
  for (const Input& input : inputs) bytes += detail::FileStamp::of(sources.emplace_back(input.path)).size;
  if (exists(output)) sources.push_back(output);  // Whoever has narrowed its mode wants it to stay so.

  TokenWriter writer(output, tokenizer.size(), detail::narrowest_mode(sources, output));
  Preparation preparation(tokenizer, options, writer, bytes);
  for (const Input& input : inputs) preparation.add(input, &input == &inputs.back());
  Prepared prepared = preparation.finish();
  if (const auto table = std::ranges::find_if(inputs, is_table); table != inputs.end()) {
    const auto others = std::ranges::count_if(inputs, is_table) - 1;
    prepared.notices.push_back(fmt::format(
        "'{}'{} read as plain text, with the header, separators and quotes; to train on one column, convert "
        "the table to JSON Lines",
        table->path.string(), others > 0 ? fmt::format(" and {} more tables are", others) : " is"));
  }
  return prepared;
}

}  // namespace braid::data
