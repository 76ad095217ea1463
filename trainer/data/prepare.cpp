#include "data/prepare.h"

#include "data/documents.h"
#include "data/encoder.h"
#include "data/json_reader.h"
#include "data/ordered_work.h"
#include "data/pieces.h"
#include "data/table_reader.h"
#include "support/cores.h"
#include "support/permissions.h"
#include "support/progress_bar.h"
#include "support/stamp.h"

#include <algorithm>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

/// The calling thread reads the inputs in order and submits their pieces. Any thread encodes a piece. The calling
/// thread then commits the pieces in order: it writes their tokens and counts their rows, so it can name a bad one.
class Preparation {
 public:
  Preparation(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer, int64_t bytes)
      : tokenizer_(tokenizer),
        options_(options),
        has_chat_template_(!chat::template_digest(options.tokenizer_files).empty()),
        writer_(writer),
        documents_(tokenizer, options, writer, prepared_),
        bar_("tokenising", bytes),
        encoders_(options.threads > 0 ? options.threads : detail::usable_cores()),
        work_(encoders_.size()) {}

  Prepared run(const std::vector<Input>& inputs) {
    try {
      for (const Input& input : inputs) read(input, &input == &inputs.back());
    } catch (const BadRecord& error) {
      work_.finish();
      refuse(error.what());
    } catch (const Error&) {
      work_.finish();  // A fault in an earlier piece comes first.
      throw;
    }
    work_.finish();
    return finish();
  }

 private:
  void read(const Input& input, bool is_last) {
    const detail::FileStamp before = detail::FileStamp::of(input.path);
    const bool is_array = input.kind == Input::Kind::Json && holds_json_array(input.path);
    work_.then([this, &input, has_rows = is_array || input.is_table()] {
      file_ = input.path.string();
      has_rows_ = has_rows;
      row_ = 1;
    });
    const TakeRows take = [this](Rows rows) { submit(std::move(rows)); };
    if (input.kind == Input::Kind::Text) {
      read_text(input.path, is_last);
    } else if (input.is_table()) {
      read_table(input, options_.fields, take, notices_of_readers_);
    } else {
      is_array ? read_json_array(input.path, take) : read_json_lines(input.path, options_.rules, take);
    }
    const detail::FileStamp after = detail::FileStamp::of(input.path);
    if (after.size != before.size || after.modified_ns != before.modified_ns)
      throw Error("'{}' changed while it was being tokenised; start again when it is complete", input.path.string());
    work_.then([this, size = before.size] {
      bytes_done_ += size;
      prepared_.ends.push_back(writer_.size());
    });
  }

  void read_text(const fs::path& file, bool is_last_input) {
    constexpr size_t kBytesOfText = 1 << 20;
    TextPart part = TextPart::First;
    // A piece with a word past the limit is refused when it is encoded.
    const auto find_cut = [&](std::string_view text) {
      return encoder(0).find_word_past_limit(text) ? text.size() : tokenizer_.last_safe_cut(text, part);
    };
    const auto take = [&](std::string piece, bool is_last, int64_t position) {
      const size_t bytes = piece.size();
      has_text_ |= bytes > 0;
      auto task = [=, this, text = std::move(piece), own_part = std::exchange(part, TextPart::Later)](size_t thread) {
        return [=, this, encoded = encoder(thread).encode(text, own_part)] {
          count(encoded, position);
          documents_.append_text(encoded.tokens);
          if (is_last) documents_.end_text(is_last_input);
        };
      };
      work_.submit(std::move(task), bytes);
    };
    read_in_pieces(file, kBytesOfText, options_.rules,
                   {find_cut, take, "the text from here on, which the tokenizer cannot cut anywhere,"});
  }

  void submit(Rows rows) {
    const size_t bytes = rows.bytes;
    auto task = [this, rows = std::move(rows)](size_t thread) {
      return [this, encoded = encoder(thread).encode(rows), position = rows.position] {
        count(encoded, position);
        for (size_t begin = 0; const auto& [kind, end] : encoded.documents) {
          documents_.add_record(kind, std::span(encoded.tokens).subspan(begin, end - begin),
                                std::span(encoded.trained).subspan(begin, end - begin));
          begin = end;
          has_text_ = true;
        }
      };
    };
    work_.submit(std::move(task), bytes);
  }

  Encoder& encoder(size_t thread) {
    std::optional<Encoder>& encoder = encoders_[thread];
    if (!encoder)
      encoder.emplace(thread == 0 ? tokenizer_ : tokenizer_.for_another_thread(), options_, has_chat_template_);
    return *encoder;
  }

  void count(const Encoded& encoded, int64_t position) {
    row_ += encoded.rows;
    if (encoded.fault) refuse(*encoded.fault);
    use_.add(encoded.use);
    for (const auto& [notice, chats] : encoded.chat_notices) {
      if (chat_notices_.size() < kMostFieldsNamed || chat_notices_.contains(notice)) chat_notices_[notice] += chats;
    }
    empty_pairs_ += encoded.empty_pairs;
    if (dropped_bytes_ == 0 && encoded.dropped_bytes > 0) first_lossy_file_ = file_;
    dropped_bytes_ += encoded.dropped_bytes;
    bar_.show(bytes_done_ + position);
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    throw UsageError("{}:{}{}: {}", file_, has_rows_ ? " row " : "", row_, reason);
  }

  Prepared finish() {
    if (!has_text_ || writer_.size() == 0)
      throw UsageError("there is no text in '{}'{}", file_, prepared_.ends.size() > 1 ? " or the files before it" : "");
    if (options_.require_fields && options_.rules == Rules::Current) use_.check_were_used(options_.fields);
    if (options_.names_template && options_.require_fields && prepared_.chats == 0)
      throw UsageError(
          "a chat template is given, but no record is a chat; remove data.chat_template (--chat-template)");
    writer_.finish(options_.tokenizer_files);
    prepared_.tokens = writer_.size();
    prepared_.notices = use_.notices(options_.fields);
    if (!notices_of_readers_.empty()) {
      const size_t others = notices_of_readers_.size() - 1;
      prepared_.notices.push_back(notices_of_readers_.front() +
                                  (others > 0 ? fmt::format(", and likewise in {} more files", others) : ""));
    }
    if (empty_pairs_ > 0)
      prepared_.notices.push_back(
          fmt::format("skipped the records whose prompt and completion are both empty: {}", empty_pairs_));
    if (documents_.untrained_chats() > 0) {
      prepared_.notices.push_back(fmt::format("{} of the {} chats have no assistant's turn, and so nothing to train on",
                                              documents_.untrained_chats(), prepared_.chats));
    }
    if (prepared_.pairs > 0 && has_chat_template_ && options_.rules == Rules::Current) {
      prepared_.notices.emplace_back(
          "prompts and completions that are plain strings are joined as they are, without the model's chat template; "
          "to train on them as "
          "chats, name that model as data.chat_template (--chat-template)");
    }
    for (const auto& [notice, chats] : chat_notices_)
      prepared_.notices.push_back(fmt::format("in {} of the {} chats, {}", chats, prepared_.chats, notice));
    if (dropped_bytes_ > 0) {
      prepared_.notices.push_back(fmt::format(
          "the tokenizer's vocabulary lacks {} of the text's bytes, first in '{}'; they are left out, as the "
          "`tokenizers` package leaves them out",
          dropped_bytes_, first_lossy_file_));
    }
    return prepared_;
  }

  const Tokenizer& tokenizer_;
  const PrepareOptions& options_;
  bool has_chat_template_;
  TokenWriter& writer_;
  Prepared prepared_;
  DocumentWriter documents_;
  detail::ProgressBar bar_;
  FieldUse use_;
  std::map<std::string, int64_t> chat_notices_;
  std::vector<std::string> notices_of_readers_;
  bool has_text_ = false;
  int64_t empty_pairs_ = 0;
  int64_t dropped_bytes_ = 0;
  std::string first_lossy_file_;

  // Where the next commit is.
  std::string file_;
  bool has_rows_ = false;  // Or else lines.
  int64_t row_ = 0;
  int64_t bytes_done_ = 0;

  std::vector<std::optional<Encoder>> encoders_;  // By thread.
  OrderedWork work_;                              // Last, so that its threads end first.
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
  // A plain text is what the field "text" stands for.
  const bool needs_records = fields.text != JsonFields().text || fields.sets_pair();
  const auto is_text = [](const Input& input) { return input.kind == Input::Kind::Text; };
  if (needs_records && options.require_fields && std::ranges::all_of(inputs, is_text)) {
    throw UsageError(
        "the field '{}' is asked for, but '{}' is read as plain text, and so is every input; the name of a file of "
        "records ends in .jsonl, .json, .csv, .tsv, .parquet or .arrow",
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
  return Preparation(tokenizer, options, writer, bytes).run(inputs);
}

}  // namespace braid::data
