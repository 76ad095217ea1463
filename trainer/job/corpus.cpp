#include "job/corpus.h"

#include "job/data_files.h"
#include "job/token_source.h"

#include <algorithm>

namespace braid::train {
namespace {

/// The training tokens that one way of choosing and tokenising the files gives.
struct TrainingData {
  TrainingData(const Config& config, const Model& model, const TokenizerFiles& tokenizer,
               const DataFiles::Options& options, const std::string& date, RunCache& cache)
      : files(DataFiles::find(config, options, cache)),
        source(config, model, tokenizer, options.rules, date, cache),
        set(naming_key("data.path", [&] { return source.open(kTraining, files.training, /*require_fields=*/true); })),
        record{options.rules, set.tokens.size(), set.digest.checksum, files.left_out} {
    record.date = source.date();
  }

  /// Makes the choices that a run keeps for as long as it has this data.
  void divide(const Config& config, RunCache& cache) {
    record.packed = packs_records(config, set.tokens);
    record.fraction = config.validation.fraction;
    record.held_out = last_share_of_each(files.training, set.ends, record.fraction, config.training.seq_len + 1);
    if (!record.packed || !set.tokens.has_mask()) return;
    const Sampling sampling(config, record.packed, source.tokenizer(), cache);
    record.held_out = of_whole_records({set.tokens, record.held_out, sampling.separator(set)}, config.training.seq_len);
  }

  DataFiles files;
  TokenSource source;
  TokenSet set;
  DataRecord record;
};

/// The job's data as the saved run had it, if it is that run's data.
std::optional<TrainingData> find_saved_data(const Config& config, const Model& model, const TokenizerFiles& tokenizer,
                                            const SavedRun& saved, RunCache& cache) {
  // The second try is for a validation file that has been edited or added inside data.path.
  for (const bool leave_out_validation : {false, true}) {
    try {
      TrainingData found(config, model, tokenizer, {saved.data.rules, saved.data.left_out, leave_out_validation},
                         saved.data.date, cache);
      std::optional<DataRecord> record = saved.recognise(found.set);
      if (!record) continue;
      record->left_out.merge(found.record.left_out);
      found.record = std::move(*record);
      return found;
    } catch (const UsageError&) {
      // What the rules of an earlier release cannot read is not its data, and today's rules may read it.
      if (saved.data.rules == data::Rules::Current) throw;
    }
  }
  return std::nullopt;
}

void check_validation_keys(const Config& config) {
  const bool has_path = !config.validation.path.empty();
  const bool has_fraction = config.validation.fraction > 0;
  if (has_path && has_fraction)
    throw UsageError("validation.path and validation.fraction are both set; remove one of them");
  for (const char* key : {"validation.interval", "validation.samples"}) {
    if (has_path || has_fraction || !config.given.contains(key) || config.given.contains("validation.fraction"))
      continue;
    throw UsageError("{} needs data to validate on; set validation.path or validation.fraction",
                     config.from_torchtitan ? "validation.enable" : key);
  }
}

void check_text_keys_are_used(const Config& config, const DataFiles& files) {
  if (holds_text(files.training) || holds_text(files.validation)) return;
  const data::JsonFields usual;
  const data::JsonFields fields = json_fields(config);
  for (const auto& [key, is_set] : {std::pair("data.text_field", fields.text != usual.text),
                                    {"data.prompt_field", fields.prompt != usual.prompt},
                                    {"data.completion_field", fields.completion != usual.completion},
                                    {"data.chat_template", !config.data.chat_template.empty()},
                                    {"data.add_bos", config.data.add_bos}}) {
    if (is_set)
      throw UsageError("{} is for text, but data.path holds tokens; remove it, or give it to `braid prepare`", key);
  }
}

int64_t most_validation_samples(const Config& config) {
  constexpr int64_t kUsualSamples = 256;
  return config.validation.samples > 0 ? config.validation.samples : kUsualSamples;
}

/// How many of the samples a validation takes.
int64_t count_for_validation(const data::Samples& samples, const Config& config) {
  const int64_t count = std::min(samples.per_epoch(), most_validation_samples(config));
  const auto is_target = [](int64_t token) { return token != data::Sample::kNoTarget; };
  for (int64_t sample = 0; sample < count; ++sample) {
    if (std::ranges::any_of(samples.read(sample).targets, is_target)) return count;
  }
  throw UsageError("the {} validation samples hold only prompts; raise validation.samples, or give more data", count);
}

/// Keeps the files of data.path out that have the tokens of a validation file, and so are that file in another format.
/// A run that `continues` keeps the training data that it had.
void hold_out_same_tokens(TrainingData& data, const TokenSet& validation, bool continues) {
  const std::vector<data::Span> spans = inputs_with_same_tokens(data.set, validation);
  int64_t tokens = 0;
  for (const data::Span& span : spans) tokens += span.end - span.begin;
  if (tokens == 0) return;
  if (!continues && tokens < data.record.tokens) data.record.held_out = spans;
  const auto is_held_out = [&](const data::Span& span) { return std::ranges::count(data.record.held_out, span) > 0; };
  data.files.notices.push_back(
      std::ranges::all_of(spans, is_held_out)
          ? fmt::format("data.path: left out, as validation data: {} tokens, of files that validation.path has in "
                        "another format",
                        tokens)
          : "validation.path: the validation loss is not a held-out loss, since the run trains on the same tokens");
}

void open_validation(const Config& config, const TrainingData& data, const std::optional<TokenSet>& set,
                     RunCache& cache, Corpus& corpus) {
  const DataRecord& record = corpus.record;
  const bool packed =
      record.packed || (set && record.rules == data::Rules::Current && packs_records(config, set->tokens));
  const Sampling sampling(config, packed, data.source.tokenizer(), cache);
  // Samples from all over the tokens, so that each file and each length of record has its part in the loss.
  const int64_t spread = packed || (!set && record.held_out.size() > 1) ? most_validation_samples(config) : 0;
  const auto open = [&](const char* key, const TokenSet& tokens, const data::Samples::Options& options) {
    auto [samples, counts] = naming_key(key, [&] { return sampling.open(tokens, options); });
    for (const std::string& notice : packing_notices(counts, config.training.seq_len))
      corpus.notices.push_back(fmt::format("{}: {}", key, notice));
    corpus.validation = std::move(samples);
    corpus.validation_counts = std::move(counts);
  };
  if (set) {
    open("validation.path", *set, {.spread = spread});
    corpus.validation_checksum = set->digest.checksum;
    for (const std::string& notice : set->notices) corpus.notices.push_back("validation.path: " + notice);
  } else if (config.validation.fraction > 0 && record.fraction > 0) {
    if (packed && record.held_out.empty()) {
      throw UsageError(
          "validation.fraction = {} leaves no whole record to validate on, beside those to train on; give more data, "
          "change the fraction, or set it to 0",
          record.fraction);
    }
    if (const int64_t held = record.tokens - corpus.training.token_count();
        !packed && held <= config.training.seq_len) {
      throw UsageError(
          "validation.fraction = {} holds out {} of the {} tokens, but one sample takes training.seq_len + 1 = {}; "
          "give more data, raise the fraction, or set it to 0",
          record.fraction, held, record.tokens, config.training.seq_len + 1);
    }
    open("validation.fraction", data.set, {.spans = record.held_out, .spread = spread});
  }
  if (corpus.validation) corpus.validation_samples = count_for_validation(*corpus.validation, config);
}

}  // namespace

Corpus Corpus::open(const Config& config, const Model& model, const TokenizerFiles& tokenizer,
                    const std::optional<SavedRun>& saved, RunCache& cache) {
  if (config.data.path.empty()) throw UsageError("the job needs data: set data.path to text, records or tokens");
  check_validation_keys(config);

  std::optional<TrainingData> data = saved ? find_saved_data(config, model, tokenizer, *saved, cache) : std::nullopt;
  // Another split is other training data, so a run takes it only on request.
  const bool splits_anew = config.job.allow_changes && config.validation.fraction > 0 && data &&
                           data->record.fraction != config.validation.fraction;
  const bool packs_anew =
      data && !config.data.packing.empty() && packs_records(config, data->set.tokens) != data->record.packed;
  const bool continues = data && !splits_anew && !packs_anew;
  if (!continues) data.emplace(config, model, tokenizer, DataFiles::Options(), "", cache).divide(config, cache);
  const DataRecord& record = data->record;
  if (record.rules == data::Rules::Current) check_text_keys_are_used(config, data->files);
  std::optional<TokenSet> validation;
  if (const DataFiles& files = data->files; !files.validation.empty()) {
    validation = naming_key("validation.path", [&] {
      return data->source.open("validation", files.validation, !holds_text(files.training));
    });
    if (!files.validates_on_training) hold_out_same_tokens(*data, *validation, continues);
  }

  const data::Samples::Options options{
      .spans = data::complement(record.held_out, record.tokens),
      .shuffle_seed = config.data.shuffle ? std::optional<uint64_t>(config.job.seed) : std::nullopt,
      .shift = record.shift};
  const Sampling sampling(config, record.packed, data->source.tokenizer(), cache);
  auto [samples, counts] = naming_key("data.path", [&] { return sampling.open(data->set, options); });
  const std::string boundaries = record.packed || config.data.document_mask ? counts.boundaries : "";
  const bool has_other_records = !boundaries.empty() && !record.boundaries.empty() && boundaries != record.boundaries;
  data->record.boundaries = boundaries;
  if (record.packed) data->record.packed_samples = samples.per_epoch();
  Corpus corpus{.training = std::move(samples),
                .counts = std::move(counts),
                .record = record,
                .continues_saved_run = continues && !has_other_records,
                .files = data->files.training.size(),
                .notices = data->files.notices};
  for (const std::string& notice : data->set.notices) corpus.notices.push_back("data.path: " + notice);
  for (const std::string& notice : packing_notices(corpus.counts, config.training.seq_len))
    corpus.notices.push_back("data.path: " + notice);
  if (config.validation.fraction == 0 && record.fraction > 0) {
    corpus.notices.push_back(
        fmt::format("the run still holds out its validation.fraction = {} of the data", record.fraction));
  } else if (record.fraction != config.validation.fraction) {
    corpus.notices.push_back(fmt::format(
        "the run keeps the split that it began with, of validation.fraction = {}{}. With job.allow_changes it takes "
        "{}, "
        "and starts again at the beginning of the data",
        record.fraction, record.fraction == 0 ? ", so it has nothing to validate on" : "", config.validation.fraction));
  }
  open_validation(config, *data, validation, cache, corpus);
  corpus.tokenizer = data->source.tokenizer();
  if (tokenizer.empty() && !model.folder.empty() && corpus.tokenizer == byte_tokenizer_files()) {
    corpus.notices.emplace_back(
        "model.path has no tokenizer, so the tokens are the text's bytes; if the model was made for other tokens, set "
        "data.tokenizer");
  }
  // So that `generate` and an export begin a prompt as the documents began.
  if (config.data.add_bos && record.rules == data::Rules::Current)
    corpus.tokenizer = with_begin_of_text(corpus.tokenizer);
  return corpus;
}

std::vector<std::filesystem::path> Corpus::token_files() const {
  std::vector<std::filesystem::path> all = training.tokens().files();
  if (validation) std::ranges::copy(validation->tokens().files(), std::back_inserter(all));
  return all;
}

}  // namespace braid::train
