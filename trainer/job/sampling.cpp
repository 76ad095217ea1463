#include "job/sampling.h"

#include <braid/error.h>

#include "support/checksum.h"

namespace braid::train {
namespace {

std::string text_of(const std::vector<data::Span>& spans) {
  std::string text;
  for (const data::Span& span : spans) text += fmt::format(" {}-{}", span.begin, span.end);
  return text;
}

void check_some_record_is_kept(const data::Counts& counts, int64_t seq_len) {
  if (counts.trained > 0) return;
  if (counts.too_long > 0) {
    throw UsageError(
        "no record has a token to train on within training.seq_len = {}; raise it to {}, which holds every record",
        seq_len, counts.needed);
  }
  throw UsageError("none of the {} records has a token to train on; a chat needs a message of the role 'assistant'",
                   counts.records);
}

}  // namespace

std::vector<std::string> packing_notices(const data::Counts& counts, int64_t seq_len) {
  std::vector<std::string> notices;
  if (counts.cut + counts.too_long > 0) {
    notices.push_back(
        fmt::format("of {} records, {} are longer than training.seq_len = {}: {} are cut, and {} are dropped, since "
                    "nothing to train on would be left; "
                    "training.seq_len = {} holds every record",
                    counts.records, counts.cut + counts.too_long, seq_len, counts.cut, counts.too_long, counts.needed));
  }
  if (counts.untrained > 0) {
    notices.push_back(
        fmt::format("of {} records, {} are dropped, since they have nothing to train on, such as an assistant's turn",
                    counts.records, counts.untrained));
  }
  return notices;
}

bool packs_records(const Config& config, const data::Tokens& tokens) {
  return config.data.packing.empty() ? tokens.record_kind() != data::RecordKind::Text
                                     : config.data.packing == "records";
}

std::optional<int32_t> Sampling::separator(const TokenSet& set) const {
  const std::optional<Config::Path> file = set.tokens.file_without_index();
  if (!file || !(packed_ || config_.data.document_mask)) return std::nullopt;
  if (!tokenizer_.empty()) {
    if (const std::optional<int32_t> end = Tokenizer(tokenizer_).end_of_text()) return end;
  }
  throw UsageError(
      "{} needs to know where the documents of '{}' end, but that file does not list them, and the job has no "
      "tokenizer with an end-of-text token; set data.tokenizer, or make the file with `braid prepare`",
      key(), file->string());
}

data::Counts Sampling::count(const TokenSet& set, const std::vector<data::Span>& spans) const {
  const int64_t length = config_.training.seq_len;
  const data::Records records{set.tokens, spans, separator(set)};
  const std::string kind =
      fmt::format("counts {} {} {}{}", length, packed_, records.separator.value_or(-1), text_of(spans));
  return cache_.remember(kind, set.tokens.files(), [&] { return data::Counts::of(records, length, packed_); });
}

CountedSamples Sampling::open(const TokenSet& set, data::Samples::Options options) const {
  const int64_t length = config_.training.seq_len;
  const data::Records records{set.tokens, options.spans.value_or(std::vector<data::Span>{{0, set.tokens.size()}}),
                              separator(set)};
  const data::Counts counts = count(set, records.spans);
  if (records.separator && counts.records <= std::ssize(records.spans) && counts.tokens == set.tokens.size() &&
      counts.tokens > length) {
    throw UsageError(
        "{} needs to know where the documents end, but the end-of-text token {} lies between none of them; set "
        "data.tokenizer to a tokenizer whose eos_token does",
        key(), *records.separator);
  }
  if (packed_) {
    check_some_record_is_kept(counts, length);
    options.packing = packing_of(set, records, counts);
  }
  options.document_mask = config_.data.document_mask;
  options.separator = records.separator;
  return {{set.tokens, length, std::move(options)}, counts};
}

data::Packing Sampling::packing_of(const TokenSet& set, const data::Records& records,
                                   const data::Counts& counts) const {
  const int64_t length = config_.training.seq_len;
  const std::string name =
      fmt::format("packing-{}.npy", detail::checksum(fmt::format("{} {} {}{}", set.digest.checksum, counts.boundaries,
                                                                 length, text_of(records.spans))));
  const Config::Path file = cache_.token_file(name);
  const nlohmann::json made = cache_.find_tokens(name);
  if (made.is_null() || !exists(file) || made.at("checksum") != cache_.checksum_of(file)) {
    cache_.make_tokens(name, [&] {
      data::pack(records, length, file);
      return nlohmann::json{{"checksum", cache_.checksum_of(file)}};
    });
    cache_.find_tokens(name);  // So that pruning keeps it.
  }
  return data::Packing(file);
}

}  // namespace braid::train
