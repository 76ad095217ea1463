#include <braid/base/descriptor.h>
#include <braid/checkpoint/manifest.h>
#include <braid/data/prepare.h>
#include <braid/train/corpus.h>

#include <sys/file.h>

namespace braid::train {
namespace {

namespace fs = std::filesystem;

TokenizerFiles choose_tokenizer(const Config& config, const Model& model, bool has_text) {
  if (!config.data.tokenizer.empty()) return read_tokenizer_files(config.data.tokenizer);
  if (!model.tokenizer.empty() || !has_text) return model.tokenizer;
  for (const char* other : {"tokenizer.model", "vocab.json"}) {
    if (model.folder.empty() || !exists(model.folder / other)) continue;
    throw UsageError(
        "the model expects the tokens of '{}', but braid reads only a tokenizer.json; set data.tokenizer to one",
        (model.folder / other).string());
  }
  constexpr int64_t kNoVocabularyOfBytes = 10'000;
  if (!model.folder.empty() && model.vocabulary > kNoVocabularyOfBytes) {
    throw UsageError(
        "'{}' has no tokenizer.json, and with {} tokens its model was not made for bytes; set this to its tokenizer",
        model.folder.string(), model.vocabulary);
  }
  return byte_tokenizer_files();
}

struct KeyedError : UsageError {
  using UsageError::UsageError;
};

/// Puts `key` before the message of any error that does not begin with a key of its own.
template <typename Open>
auto naming_key(std::string_view key, const Open& open) {
  try {
    return open();
  } catch (const KeyedError&) {
    throw;
  } catch (const UsageError& error) {
    throw KeyedError("{}: {}", key, error.what());
  }
}

// It changes with whatever the tokens depend on.
std::string cache_name(const std::string& role, const std::vector<data::Input>& inputs, const TokenizerFiles& tokenizer,
                       const data::JsonFields& fields) {
  std::string facts = fmt::format("{:?}{:?}{:?}", fields.text, fields.prompt, fields.completion);
  for (const auto& [name, text] : tokenizer) facts += text;
  for (const data::Input& input : inputs) {
    facts += fmt::format("{:?}{} {}", input.path.string(), file_size(input.path),
                         last_write_time(input.path).time_since_epoch().count());
  }
  return fmt::format("{}-{}.npy", role, detail::checksum(facts));
}

fs::path tokenise_once(const std::string& role, const std::vector<data::Input>& inputs, const TokenizerFiles& files,
                       const Config& config, const Model& model) {
  const data::JsonFields fields{config.data.text_field, config.data.prompt_field, config.data.completion_field};
  const fs::path folder = config.job.output / "tokens";
  fs::path file = folder / cache_name(role, inputs, files, fields);
  if (exists(file)) return file;
  const auto origin = config.data.tokenizer.empty() ? model.folder / kTokenizerFile : config.data.tokenizer;
  const Tokenizer tokenizer = naming_key("data.tokenizer", [&] { return Tokenizer(files, origin); });
  if (tokenizer.size() > model.vocabulary && files != byte_tokenizer_files()) {
    throw UsageError("the tokenizer has {} tokens, but the model only {}; set model.vocabulary to {}", tokenizer.size(),
                     model.vocabulary, tokenizer.size());
  }

  std::error_code error;
  if (create_directories(folder, error); error)
    throw KeyedError("job.output: cannot keep the tokens in '{}': {}; set another", folder.string(), error.message());
  // Under a cluster's launcher every rank comes here. Without locks they all do the work, which is only slower.
  const detail::Descriptor lock(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool alone = flock(lock.get(), LOCK_EX) == 0;
  if (exists(file)) return file;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (alone && entry.path().filename().string().find(role + "-") <= 1) remove(entry.path());
  }
  data::prepare(inputs, tokenizer, {.fields = fields, .add_bos = config.data.add_bos, .tokenizer_files = files}, file);
  return file;
}

data::Tokens open_tokens(const std::string& role, const std::vector<data::Input>& inputs,
                         const TokenizerFiles& tokenizer, const Config& config, const Model& model) {
  if (inputs.front().kind != data::Input::Kind::Tokens)
    return {{tokenise_once(role, inputs, tokenizer, config, model)}, model.vocabulary};
  std::vector<fs::path> files;
  for (const data::Input& input : inputs) files.push_back(input.path);
  return {files, model.vocabulary};
}

/// How many of the samples a validation takes.
int64_t count_for_validation(const data::Samples& samples, const Config& config) {
  constexpr int64_t kUsualSamples = 256;
  const int64_t count =
      std::min(samples.per_epoch(), config.validation.samples > 0 ? config.validation.samples : kUsualSamples);
  std::vector<int64_t> row(config.training.seq_len + 1);
  std::vector<int64_t> mask(row.size());
  for (int64_t sample = 0; sample < count; ++sample) {
    samples.read(sample, row, mask);
    if (std::count(mask.begin() + 1, mask.end(), 0) < config.training.seq_len) return count;
  }
  throw UsageError("the {} validation samples hold only prompts; raise validation.samples, or give more data", count);
}

void check_validation_keys(const Config& config) {
  const bool has_path = !config.validation.path.empty();
  const bool has_fraction = config.validation.fraction > 0;
  if (has_path && has_fraction)
    throw UsageError("validation.path and validation.fraction are both set; remove one of them");
  for (const char* key : {"validation.interval", "validation.samples"}) {
    if (has_path || has_fraction || !config.given.contains(key) || config.given.contains("validation.fraction"))
      continue;
    throw UsageError("{} needs data to validate on; set validation.path or validation.fraction", key);
  }
}

}  // namespace

Corpus Corpus::open(const Config& config, const Model& model) {
  if (config.data.path.empty()) throw UsageError("the job needs data: set data.path to text, JSON Lines or tokens");
  check_validation_keys(config);
  const auto& held_out_paths = config.validation.path;
  const auto inputs =
      naming_key("data.path", [&] { return data::find_inputs(config.data.path, {config.job.output}).inputs; });
  const auto held_out = naming_key("validation.path", [&] {
    return held_out_paths.empty()
               ? inputs
               : data::find_inputs(held_out_paths, {config.job.output, data::Rules::Current, data::Split::Validation})
                     .inputs;
  });
  const bool has_text =
      inputs.front().kind != data::Input::Kind::Tokens || held_out.front().kind != data::Input::Kind::Tokens;
  const TokenizerFiles tokenizer =
      naming_key("data.tokenizer", [&] { return choose_tokenizer(config, model, has_text); });

  const int64_t length = config.training.seq_len;
  const data::Tokens tokens =
      naming_key("data.path", [&] { return open_tokens("training", inputs, tokenizer, config, model); });
  const auto kept =
      tokens.size() - static_cast<int64_t>(config.validation.fraction * static_cast<double>(tokens.size()));
  const auto seed = config.data.shuffle ? std::optional<uint64_t>(config.job.seed) : std::nullopt;
  Corpus corpus{naming_key("data.path", [&] { return data::Samples(tokens, length, seed, 0, kept); }), std::nullopt,
                tokenizer, inputs.size()};
  if (config.validation.fraction > 0) {
    corpus.validation =
        naming_key("validation.fraction", [&] { return data::Samples(tokens, length, std::nullopt, kept); });
  } else if (!held_out_paths.empty()) {
    corpus.validation = naming_key("validation.path", [&] {
      return data::Samples(open_tokens("validation", held_out, tokenizer, config, model), length, std::nullopt);
    });
  }
  if (corpus.validation) corpus.validation_samples = count_for_validation(*corpus.validation, config);
  return corpus;
}

}  // namespace braid::train
