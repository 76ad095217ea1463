#include <braid/base/progress_bar.h>
#include <braid/data/prepare.h>
#include <braid/data/stream.h>
#include <braid/data/token_writer.h>

#include <fmt/ranges.h>

#include <simdjson.h>

#include <algorithm>
#include <functional>

namespace braid::data {
namespace {

int64_t total_bytes(const std::vector<Input>& inputs) {
  int64_t bytes = 0;
  for (const Input& input : inputs) bytes += static_cast<int64_t>(file_size(input.path));
  return bytes;
}

class Preparation {
 public:
  Preparation(const Tokenizer& tokenizer, const JsonFields& fields, const std::filesystem::path& output, int64_t bytes)
      : tokenizer_(tokenizer), fields_(fields), writer_(output, tokenizer.size()), bar_("tokenising", bytes) {
    if (tokenizer.end_of_text()) end_of_text_ = {*tokenizer.end_of_text()};
    end_of_record_ = end_of_text_;
    if (end_of_record_.empty()) tokenizer.encode("\n", end_of_record_);
    if (tokenizer.suffix() == end_of_text_ && !end_of_text_.empty()) end_of_text_ = end_of_record_ = {};
  }

  void add(const Input& input) {
    if (input.kind == Input::Kind::Tokens)
      throw UsageError("'{}' holds tokens already; train on it as it is", input.path.string());
    if (std::exchange(after_text_, input.kind == Input::Kind::Text)) writer_.append(end_of_text_);
    file_ = input.path.string();
    line_ = 1;
    TextStream stream(input.path);
    input.kind == Input::Kind::Text ? add_text(stream) : add_lines(stream);
    bytes_done_ += stream.position();
    prepared_.ends.push_back(writer_.size());
  }

  Prepared finish() {
    if (writer_.size() == 0)
      throw UsageError("there is no text in '{}'{}", file_, prepared_.documents > 1 ? " or the files before it" : "");
    writer_.finish();
    prepared_.tokens = writer_.size();
    return prepared_;
  }

 private:
  // Hands `take` the text up to wherever `find_cut` allows, and at last the rest.
  template <typename FindCut, typename Take>
  void in_pieces(TextStream& stream, const FindCut& find_cut, const Take& take) {
    std::string text;
    // Text without a cut is searched again only when it has doubled.
    for (size_t searched = 0; stream.read(text);) {
      if (text.size() < 2 * searched) continue;
      const size_t cut = find_cut(std::string_view(text));
      take(std::string_view(text).substr(0, cut));
      searched = text.erase(0, cut).size();
      bar_.show(bytes_done_ + stream.position());
    }
    take(text);
  }

  void append(std::string_view text, bool learnt = true) {
    tokens_.clear();
    tokenizer_.encode(text, tokens_);
    writer_.append(tokens_, learnt);
  }

  void add_text(TextStream& stream) {
    ++prepared_.documents;
    writer_.append(tokenizer_.prefix());
    const auto take = [this](std::string_view text) {
      const std::optional<size_t> invalid = tokenizer_.first_invalid(text);
      line_ += std::ranges::count(text.substr(0, invalid.value_or(text.size())), '\n');
      if (invalid)
        refuse(fmt::format("byte 0x{:02X} is not UTF-8; convert the file, for instance with iconv",
                           static_cast<uint8_t>(text[*invalid])));
      append(text);
    };
    in_pieces(stream, std::bind_front(&Tokenizer::last_safe_cut, &tokenizer_), take);
    writer_.append(tokenizer_.suffix());
  }

  void add_lines(TextStream& stream) {
    const auto take = [this](std::string_view lines) {
      for (; !lines.empty(); ++line_) {
        const std::string_view line = lines.substr(0, lines.find('\n'));
        if (line.find_first_not_of(" \t\r") != std::string_view::npos) add_record(line);
        lines.remove_prefix(std::min(line.size() + 1, lines.size()));
      }
    };
    in_pieces(stream, [](std::string_view text) { return text.rfind('\n') + 1; }, take);
  }

  void add_record(std::string_view line) {
    simdjson::dom::object record;
    if (const auto error = parser_.parse(line.data(), line.size()).get(record)) {
      refuse(fmt::format("each line must be one JSON object, and this is not ({})", simdjson::error_message(error)));
    }
    const auto field = [&](const std::string& name) -> std::optional<std::string_view> {
      if (record.at_key(name).error() != simdjson::SUCCESS) return std::nullopt;
      std::string_view text;
      if (record.at_key(name).get(text) != simdjson::SUCCESS)
        refuse(fmt::format("the field '{}' must be a string", name));
      return text;
    };
    const bool text_asked_for = fields_.text != JsonFields().text && field(fields_.text);
    const auto completion = text_asked_for ? std::nullopt : field(fields_.completion);
    const auto prompt = completion ? field(fields_.prompt) : std::nullopt;
    const auto text = prompt ? completion : field(fields_.text);
    if (!text) refuse_fields(record);

    ++prepared_.documents;
    const int64_t start = writer_.size();
    writer_.append(tokenizer_.prefix(), !prompt);
    if (prompt) {
      append(*prompt, /*learnt=*/false);
      prepared_.prompt_tokens += writer_.size() - start;
    }
    append(*text);
    writer_.append(tokenizer_.suffix());
    writer_.append(end_of_record_);
  }

  [[noreturn]] void refuse_fields(simdjson::dom::object record) const {
    std::vector<std::string_view> names;
    for (const auto field : record) names.push_back(field.key);
    refuse(
        fmt::format("a line needs the field '{}', or '{}' and '{}', but this has [{}]; name yours as the text, prompt "
                    "or completion field",
                    fields_.text, fields_.prompt, fields_.completion, fmt::join(names, ", ")));
  }

  [[noreturn]] void refuse(std::string_view reason) const { throw UsageError("{}:{}: {}", file_, line_, reason); }

  const Tokenizer& tokenizer_;
  const JsonFields& fields_;
  TokenWriter writer_;
  detail::ProgressBar bar_;
  simdjson::dom::parser parser_;
  std::vector<int32_t> end_of_text_;
  std::vector<int32_t> end_of_record_;
  std::vector<int32_t> tokens_;
  Prepared prepared_;
  bool after_text_ = false;
  std::string file_;
  int64_t line_ = 0;
  int64_t bytes_done_ = 0;
};

}  // namespace

Prepared prepare(const std::vector<Input>& inputs, const Tokenizer& tokenizer, const PrepareOptions& options,
                 const std::filesystem::path& output) {
  Preparation preparation(tokenizer, options.fields, output, total_bytes(inputs));
  for (const Input& input : inputs) preparation.add(input);
  return preparation.finish();
}

}  // namespace braid::data
