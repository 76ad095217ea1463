#include "job/validation.h"

#include "job/data_files.h"

#include <algorithm>

namespace braid::train {
namespace {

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

/// With `spreads`, the samples come from all over the tokens, so that each file and each length of record has its part
/// in the loss.
ValidationSet open_set(const Config& config, const TokenSet& tokens, const Sampling& sampling,
                       std::optional<std::vector<data::Span>> spans, bool spreads) {
  auto [samples, counts] =
      sampling.open(tokens, {.spans = std::move(spans), .spread = spreads ? most_validation_samples(config) : 0});
  const int64_t taken = count_for_validation(samples, config);
  return {.samples = data::Mixture(std::move(samples)), .counts = std::move(counts), .taken = taken};
}

}  // namespace

void check_validation_keys(const Config& config) {
  const bool has_path = !config.validation.path.empty();
  const bool has_fraction = config.validation.fraction > 0;
  if (has_path && has_fraction)
    throw UsageError("validation.path and validation.fraction are both set; remove one of them");
  for (const char* key : {"validation.interval", "validation.samples"}) {
    if (has_path || has_fraction || !config.validation.sets.empty() || !config.given.contains(key) ||
        config.given.contains("validation.fraction"))
      continue;
    throw UsageError("{} needs data to validate on; set validation.path or validation.fraction",
                     config.from_torchtitan ? "validation.enable" : key);
  }
}

ValidationSet open_validation_files(const Config& config, const std::string& name, const TokenSet& tokens,
                                    const Sampling& sampling) {
  ValidationSet set =
      naming_key(validation_key(name), [&] { return open_set(config, tokens, sampling, {}, sampling.is_packed()); });
  set.name = name;
  set.checksum = tokens.digest.checksum;
  return set;
}

ValidationSet open_held_out(const Config& config, const DataRecord& record, const TokenSet& tokens,
                            const Sampling& sampling) {
  if (record.packed && record.held_out.empty()) {
    throw UsageError(
        "validation.fraction = {} leaves no whole record to validate on, beside those to train on; give more data, "
        "change the fraction, or set it to 0",
        record.fraction);
  }
  int64_t held = 0;
  for (const data::Span& span : record.held_out) held += span.size();
  if (!record.packed && held <= config.training.seq_len) {
    throw UsageError(
        "validation.fraction = {} holds out {} of the {} tokens, but one sample takes training.seq_len + 1 = {}; "
        "give more data, raise the fraction, or set it to 0",
        record.fraction, held, record.tokens, config.training.seq_len + 1);
  }
  return naming_key("validation.fraction", [&] {
    return open_set(config, tokens, sampling, record.held_out, record.packed || record.held_out.size() > 1);
  });
}

}  // namespace braid::train
