#include "data/json_lines.h"

#include <braid/error.h>

#include "support/unicode.h"
#include "tokenizer/unicode.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <simdjson.h>

#include <algorithm>
#include <set>

namespace braid::data {
namespace {

constexpr size_t kMostFieldsNamed = 20;

/// Without a byte-order mark before it, as joined files have, and without a comma after it, as pasted records have.
std::string_view bare_record(std::string_view line) {
  if (line.starts_with(detail::kUtf8Mark)) line.remove_prefix(detail::kUtf8Mark.size());
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  line = line.substr(0, line.find_last_not_of(" \t") + 1);
  if (line.ends_with(',')) line.remove_suffix(1);
  return line;
}

// Why the parser refused `line`. simdjson does not say where it stopped, so a slower parser finds the place.
std::string explain_refusal(std::string_view line) {
  if (const auto at = detail::first_invalid_utf8(line)) {
    return fmt::format("byte 0x{:02X} is not UTF-8; convert the file, for instance with iconv",
                       static_cast<uint8_t>(line[*at]));
  }
  if (line.starts_with('[')) {
    return "this is a JSON array, which braid cannot read; each line must be one JSON object, as `jq -c '.[]'` writes";
  }
  if (!line.starts_with('{'))
    return fmt::format("each line must be one JSON object, but this begins {:?}", line.substr(0, 20));
  size_t at = std::string_view::npos;
  bool in_surrogate = false;
  try {
    std::ignore = nlohmann::json::parse(line);
  } catch (const nlohmann::json::parse_error& error) {
    at = error.byte - 1;
    in_surrogate = std::string_view(error.what()).find("invalid string: surrogate") != std::string_view::npos;
  } catch (const nlohmann::json::out_of_range&) {
    at = std::string_view::npos;
  }
  if (at == std::string_view::npos) return "this JSON object has a number beyond 64 bits, or is nested too deeply";
  if (at >= line.size()) {
    return "each line must be one JSON object, but this one does not end on its line; the file is cut short, or is "
           "indented JSON, which `jq -c .` turns into JSON Lines";
  }
  const std::string_view before = line.substr(0, line.find_last_not_of(" \t", at - 1) + 1);
  const std::string_view rest = line.substr(at);
  std::string_view cause = "it is not valid JSON";
  if (in_surrogate) {
    cause = "a \\u escape is half of a surrogate pair, as when a text was cut within an emoji; remove it";
  } else if (before.ends_with(',') && (rest.starts_with('}') || rest.starts_with(']'))) {
    cause = "it has a trailing comma, which JSON does not allow";
  } else if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
    cause = "it has NaN or Infinity, which JSON does not allow; write null";
  } else if (before.ends_with('}') && rest.starts_with('{')) {
    cause = "a second object follows the first; put each on a line of its own";
  } else if (static_cast<uint8_t>(rest.front()) < ' ') {
    cause = "it has a tab or another control character that is not escaped";
  }
  const size_t shown = at - std::min<size_t>(at, 20);
  return fmt::format("the JSON object is broken at byte {}, in {:?}: {}", at + 1, line.substr(shown, 30), cause);
}

}  // namespace

struct RecordParser::State {
  std::optional<std::string_view> string_field(simdjson::dom::object record, const std::string& name) const {
    simdjson::dom::element value;
    if (record.at_key(name).get(value) != simdjson::SUCCESS) return std::nullopt;
    std::string_view text;
    if (value.get(text) == simdjson::SUCCESS) return text;
    throw UsageError("the field '{}' must be a string, but is {:.40}", name, simdjson::minify(value));
  }

  [[noreturn]] void refuse_fields(simdjson::dom::object record, std::string_view needed) const {
    std::vector<std::string_view> names;
    for (const auto field : record) {
      if (names.size() < kMostFieldsNamed) names.push_back(field.key);
    }
    throw UsageError("a line needs {}, but this has [{}]; name yours as the text, prompt or completion field", needed,
                     fmt::join(names, ", "));
  }

  // A text field that the user has set comes first, then a prompt with its completion, then the usual text field.
  Record pick(simdjson::dom::object record) const {
    const auto has = [&](const std::string& name) { return record.at_key(name).error() == simdjson::SUCCESS; };
    if (!(sets_text && has(fields.text))) {
      if (has(fields.prompt) && has(fields.completion))
        return {string_field(record, fields.prompt), *string_field(record, fields.completion)};
      const bool has_half = (sets_prompt && has(fields.prompt)) || (sets_completion && has(fields.completion));
      if (has_half && rules == Rules::Current)
        refuse_fields(record, fmt::format("both '{}' and '{}'", fields.prompt, fields.completion));
    }
    if (const auto text = string_field(record, fields.text)) return {std::nullopt, *text};
    refuse_fields(record,
                  fmt::format("the field '{}', or '{}' and '{}'", fields.text, fields.prompt, fields.completion));
  }

  void count(simdjson::dom::object record, bool is_pair) {
    ++(is_pair ? pairs : texts);
    int used = 0;
    for (const auto field : record) {
      if (is_pair ? field.key == fields.prompt || field.key == fields.completion : field.key == fields.text) {
        ++used;
      } else if (unused.size() <= kMostFieldsNamed && !unused.contains(field.key)) {
        unused.emplace(field.key.substr(0, 100));
      }
    }
    if (used > (is_pair ? 2 : 1) && rules == Rules::Current)
      throw UsageError("a field to train on appears twice in this line, and JSON does not say which counts");
  }

  JsonFields fields;
  Rules rules;
  bool sets_text = rules == Rules::Current ? fields.sets_text() : fields.text != JsonFields().text;
  bool sets_prompt = fields.prompt != JsonFields().prompt;
  bool sets_completion = fields.completion != JsonFields().completion;
  simdjson::dom::parser parser{};
  int64_t texts = 0;
  int64_t pairs = 0;
  std::set<std::string, std::less<>> unused;
};

RecordParser::RecordParser(JsonFields fields, Rules rules)
    : state_(std::make_unique<State>(State{std::move(fields), rules})) {}

RecordParser::~RecordParser() = default;

Record RecordParser::parse(std::string_view line) {
  line = bare_record(line);
  simdjson::dom::object object;
  const simdjson::error_code error = state_->parser.parse(line.data(), line.size()).get(object);
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (error != simdjson::SUCCESS) throw UsageError("{}", explain_refusal(line));
  const Record record = state_->pick(object);
  state_->count(object, record.prompt.has_value());
  return record;
}

void RecordParser::check_fields_were_used() const {
  const State& state = *state_;
  if (state.sets_text && state.texts == 0 && state.pairs > 0) {
    throw UsageError("the text field is set to '{}', but no line has that field; they have '{}' and '{}'",
                     state.fields.text, state.fields.prompt, state.fields.completion);
  }
  if (state.fields.sets_pair() && state.pairs == 0) {
    throw UsageError(
        "the prompt and completion fields are set to '{}' and '{}', but no line was read that way; every line has the "
        "text field '{}'{}",
        state.fields.prompt, state.fields.completion, state.fields.text,
        state.unused.empty() ? "" : fmt::format(", and the other fields are [{}]", fmt::join(state.unused, ", ")));
  }
}

std::vector<std::string> RecordParser::notices() const {
  const State& state = *state_;
  std::vector<std::string> notices;
  if (state.texts > 0 && state.pairs > 0) {
    notices.push_back(fmt::format("{} lines of JSON Lines were read as '{}' and '{}', and {} as '{}'", state.pairs,
                                  state.fields.prompt, state.fields.completion, state.texts, state.fields.text));
  }
  if (!state.unused.empty()) {
    notices.push_back(fmt::format("these fields of the JSON Lines are not used: {}{}", fmt::join(state.unused, ", "),
                                  state.unused.size() > kMostFieldsNamed ? ", and perhaps more" : ""));
  }
  return notices;
}

}  // namespace braid::data
