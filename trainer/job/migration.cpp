#include "job/migration.h"

#include "hub/weights.h"
#include "job/run_folder.h"
#include "report/run.h"
#include "support/checksum.h"
#include "support/files.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <fnmatch.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

namespace braid::train {
namespace {

constexpr int64_t kElementsHashed = 4096;

/// The facts in "250 tokens (their start hashes to 0123abcd) in samples of 8, shuffled by seed 0".
struct DataSentence {
  explicit DataSentence(const std::string& text) {
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): braid wrote the text, and its checksum holds
    const int fields = std::sscanf(text.c_str(),
                                   "%" SCNd64 " tokens (their start hashes to %8c) in samples of %" SCNd64
                                   ", shuffled by seed %" SCNd64,
                                   &training_tokens, start.data(), &seq_len, &seed);
    if (fields < 3) throw UsageError("a checkpoint describes its data as {:?}, which no braid writes", text);
    shuffle = fields == 4;
  }

  /// If these are the tokens, which of the `fractions` the run held out. braid 0.1 took it from the end of all of them.
  std::optional<double> match(const data::Tokens& tokens, const std::vector<double>& fractions) const {
    const auto fraction = std::ranges::find_if(fractions, [&](double share) {
      return tokens.size() - static_cast<int64_t>(share * static_cast<double>(tokens.size())) == training_tokens;
    });
    if (fraction == fractions.end()) return std::nullopt;
    std::vector<int64_t> first(std::min(kElementsHashed, training_tokens));
    tokens.read(0, first);
    const bool same = detail::checksum(fmt::to_string(fmt::join(first, " "))).starts_with(start);
    return same ? std::optional(*fraction) : std::nullopt;
  }

  int64_t training_tokens = 0;
  std::string start = std::string(8, ' ');
  int64_t seq_len = 0;
  int64_t seed = 0;
  bool shuffle = false;
};

/// The checksum of all of the run's tokens, if the file into which it tokenised its text is still there.
std::string checksum_of_old_token_file(const SavedRun& run, const DataSentence& sentence,
                                       const std::vector<double>& fractions, const Config::Path& output,
                                       RunCache& cache) {
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(output / kTokensFolder, absent)) {
    const std::string name = entry.path().filename();
    if (fnmatch("training-????????????????.npy", name.c_str(), 0) != 0) continue;
    try {
      const TokenSet set = open_token_files({entry.path()}, run.model.vocabulary, data::Rules::Original, cache);
      // Later releases record the tokenizer in each file that they make.
      if (set.tokens.tokenizer().empty() && sentence.match(set.tokens, fractions)) return set.digest.checksum;
    } catch (const UsageError&) {
      continue;  // The file is not this run's, or is damaged.
    }
  }
  return "";
}

}  // namespace

std::string origin_as_in_0_1(const Model& model) {
  if (model.folder.empty()) return "";
  StoredWeights weights(model);
  const at::Tensor start =
      weights.read(weights.names().back()).flatten().slice(0, 0, kElementsHashed).to(at::kFloat).contiguous();
  return detail::checksum({static_cast<const char*>(start.const_data_ptr()), start.nbytes()});
}

SavedRun migrate_from_0_1(SavedRun run, const std::string& data, const Config& config, RunCache& cache) {
  const Config::Path settings = config.job.output / report::kSettingsFile;
  if (exists(settings)) {
    run.config = from_toml(detail::read_text(settings), settings);
  } else {
    run.config = config;
    if (config.training.dtype == "auto") run.config.training.dtype = "float32";  // That release's default.
    run.notices.push_back(
        fmt::format("'{}' is missing, so the job's settings cannot be compared with those that the "
                    "checkpoint of braid 0.1 was trained with",
                    settings.string()));
  }
  // resolved.toml does not say where a setting came from. This choice keeps the most checkpoints.
  run.config.overridden.insert("checkpoint.keep");
  const DataSentence sentence(data);
  run.config.training.seq_len = sentence.seq_len;
  run.config.data.shuffle = sentence.shuffle;
  if (sentence.shuffle) run.config.job.seed = sentence.seed;

  // A start that ended before its first save may have written another fraction into resolved.toml.
  const std::vector<double> fractions = {run.config.validation.fraction, config.validation.fraction, 0};
  run.data = {.rules = data::Rules::Original,
              .checksum = checksum_of_old_token_file(run, sentence, fractions, config.job.output, cache)};
  if (run.data.checksum.empty())
    run.notices.emplace_back(
        "braid 0.1 recorded only the length and the start of the data, so the rest cannot be compared");
  run.recognise = [sentence, fractions, saved = run.data](const TokenSet& set) -> std::optional<DataRecord> {
    const std::optional<double> fraction = sentence.match(set.tokens, fractions);
    if (!fraction) return std::nullopt;
    if (!saved.checksum.empty() && saved.checksum != set.digest.checksum) return std::nullopt;
    DataRecord record = saved;
    record.fraction = *fraction;
    record.tokens = set.tokens.size();
    record.checksum = set.digest.checksum;
    if (record.tokens > sentence.training_tokens) record.held_out = {{sentence.training_tokens, record.tokens}};
    return record;
  };
  return run;
}

}  // namespace braid::train
