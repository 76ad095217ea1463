#include "job/corpus.h"

#include "job/mixing.h"
#include "job/token_source.h"

#include <algorithm>

namespace braid::train {
namespace {

using Topic = DataNotice::Topic;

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

  std::vector<int64_t> source_ends(const Config& config) const {
    return ends_of_sources(config, files.training, set.ends);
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

void check_text_keys_are_used(const Config& config, const DataFiles& files) {
  const auto has_text = [](const DataFiles::Validation& set) { return holds_text(set.inputs); };
  if (holds_text(files.training) || std::ranges::any_of(files.validation, has_text)) return;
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

/// Keeps the files of data.path out that have the tokens of a validation file, and so are that file in another format.
/// A run that `continues` keeps the training data that it had.
void hold_out_same_tokens(TrainingData& data, const std::string& key, const TokenSet& validation, bool continues) {
  const std::vector<data::Span> spans = inputs_with_same_tokens(data.set, validation);
  int64_t tokens = 0;
  for (const data::Span& span : spans) tokens += span.size();
  if (tokens == 0) return;
  std::vector<data::Span>& held_out = data.record.held_out;
  if (!continues && tokens < data.record.tokens) held_out = united(held_out, spans);
  if (united(held_out, spans) == held_out) {
    data.files.notices.push_back(
        {fmt::format("data.path: left out, as validation data: {} tokens, of files that {} has in another format",
                     tokens, key),
         Topic::Training});
  } else {
    data.files.notices.push_back(
        {key + ": the validation loss is not a held-out loss, since the run trains on the same tokens",
         Topic::Overlap});
  }
}

/// The tokens of each of `data.files.validation`.
std::vector<TokenSet> tokenise_validation(TrainingData& data, bool continues) {
  std::vector<TokenSet> sets;
  for (const auto& [name, inputs, is_trained_on] : data.files.validation) {
    const std::string key = validation_key(name);
    sets.push_back(naming_key(key, std::bind_front(&TokenSource::open, &data.source, "validation", inputs,
                                                   !holds_text(data.files.training))));
    if (!is_trained_on) hold_out_same_tokens(data, key, sets.back(), continues);
  }
  return sets;
}

void open_validation(const Config& config, const TrainingData& data, const std::vector<TokenSet>& tokens,
                     RunCache& cache, Corpus& corpus) {
  const DataRecord& record = corpus.record;
  const auto add = [&](const std::string& key, ValidationSet set, std::vector<std::string> notices) {
    std::ranges::move(packing_notices(set.counts, config.training.seq_len), std::back_inserter(notices));
    for (const std::string& notice : notices) corpus.notices.push_back({fmt::format("{}: {}", key, notice)});
    corpus.validation.push_back(std::move(set));
  };
  if (config.validation.fraction > 0 && record.fraction > 0) {
    const Sampling sampling(config, record.packed, data.source.tokenizer(), cache);
    add("validation.fraction", open_held_out(config, record, data.set, sampling), {});
  }
  for (size_t set = 0; set < tokens.size(); ++set) {
    const std::string& name = data.files.validation[set].name;
    const bool packed = (record.packed && !config.data_stands_in) ||
                        (record.rules == data::Rules::Current && packs_records(config, tokens[set].tokens));
    const Sampling sampling(config, packed, data.source.tokenizer(), cache);
    add(validation_key(name), open_validation_files(config, name, tokens[set], sampling), tokens[set].notices);
  }
}

/// The training samples. Notes in the record how they are divided among the sources.
data::Mixture open_training(const Config& config, TrainingData& data, const Sampling& sampling) {
  DataRecord& record = data.record;
  const data::Samples::Options options{
      .spans = data::complement(record.held_out, record.tokens),
      .shuffle_seed = config.data.shuffle ? std::optional<uint64_t>(config.job.seed) : std::nullopt,
      .shift = record.shift};
  const std::vector<int64_t> ends = data.source_ends(config);
  data::Mixture mixture =
      ends.empty() ? data::Mixture(naming_key("data.path", [&] { return sampling.open(data.set, options).samples; }))
                   : mix_sources(config, sampling, data.set, options, ends);
  record.mix = record_of(mixture, ends);
  return mixture;
}

}  // namespace

Corpus Corpus::open(const Config& config, const Model& model, const TokenizerFiles& tokenizer,
                    const std::optional<SavedRun>& saved, RunCache& cache) {
  if (config.data.path.empty()) throw UsageError("the job needs data: set data.path to text, records or tokens");
  check_validation_keys(config);
  check_weights(config);

  std::optional<TrainingData> data = saved ? find_saved_data(config, model, tokenizer, *saved, cache) : std::nullopt;
  // Another split is other training data, so a run takes it only on request.
  const bool splits_anew = config.job.allow_changes && config.validation.fraction > 0 && data &&
                           data->record.fraction != config.validation.fraction;
  const bool packs_anew =
      data && !config.data.packing.empty() && packs_records(config, data->set.tokens) != data->record.packed;
  const bool continues = data && !splits_anew && !packs_anew && data->source_ends(config) == data->record.mix.ends;
  if (!continues) data.emplace(config, model, tokenizer, DataFiles::Options(), "", cache).divide(config, cache);
  const DataRecord& record = data->record;
  if (record.rules == data::Rules::Current) check_text_keys_are_used(config, data->files);
  const std::vector<TokenSet> validation = tokenise_validation(*data, continues);

  const Sampling sampling(config, record.packed, data->source.tokenizer(), cache);
  data::Mixture samples = open_training(config, *data, sampling);
  data::Counts counts = sampling.count(data->set, data::complement(record.held_out, record.tokens));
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
  for (const std::string& notice : data->set.notices)
    corpus.notices.push_back({"data.path: " + notice, Topic::Training});
  for (const std::string& notice : packing_notices(corpus.counts, config.training.seq_len))
    corpus.notices.push_back({"data.path: " + notice, Topic::Training});
  if (config.validation.fraction == 0 && record.fraction > 0) {
    corpus.notices.push_back(
        {fmt::format("the run still holds out its validation.fraction = {} of the data", record.fraction)});
  } else if (record.fraction != config.validation.fraction) {
    corpus.notices.push_back({fmt::format(
        "the run keeps the split that it began with, of validation.fraction = {}{}. With job.allow_changes it takes "
        "{}, and starts again at the beginning of the data",
        record.fraction, record.fraction == 0 ? ", so it has nothing to validate on" : "",
        config.validation.fraction)});
  }
  open_validation(config, *data, validation, cache, corpus);
  corpus.tokenizer = data->source.tokenizer();
  if (tokenizer.empty() && !model.folder.empty() && corpus.tokenizer == byte_tokenizer_files()) {
    corpus.notices.push_back(
        {"model.path has no tokenizer, so the tokens are the text's bytes; if the model was made for other tokens, set "
         "data.tokenizer"});
  }
  // So that `generate` and an export begin a prompt as the documents began.
  if (config.data.add_bos && record.rules == data::Rules::Current)
    corpus.tokenizer = with_begin_of_text(corpus.tokenizer);
  return corpus;
}

std::vector<std::filesystem::path> Corpus::token_files() const {
  std::vector<std::filesystem::path> all = training.tokens().files();
  for (const ValidationSet& set : validation) std::ranges::copy(set.samples.tokens().files(), std::back_inserter(all));
  return all;
}

}  // namespace braid::train
