#include "job/resume.h"

#include <braid/checkpoint/checkpoint.h>

#include "config/lr_schedule.h"
#include "hub/adapters.h"
#include "job/balancing.h"
#include "job/check.h"
#include "job/mixing.h"
#include "job/read_config.h"
#include "job/run_folder.h"
#include "report/run.h"
#include "support/files.h"

#include <fmt/ranges.h>

namespace braid::train {
namespace {

using Texts = std::vector<std::string>;

/// Whether the job's `tokenizer` is the saved run's. A run of braid 0.1 read tokenizer.json alone, without the
/// tokens that the files beside it add.
bool has_saved_tokenizer(const SavedRun& saved, const Config& config, const Model& model, TokenizerFiles tokenizer) {
  if (same_vocabulary(tokenizer, saved.model.tokenizer)) return true;
  Config::Path file = config.data.tokenizer.empty() ? model.folder : config.tokenizer_path();
  if (is_directory(file)) file /= kTokenizerFile;
  if (!is_regular_file(file)) return false;
  tokenizer[kTokenizerFile] = detail::read_text(file);
  return same_vocabulary(tokenizer, saved.model.tokenizer);
}

bool is_same_folder(const Config::Path& one, const Config::Path& other) {
  std::error_code absent;
  return equivalent(one, other, absent);
}

std::map<std::string, std::string> deciding_settings(Config config) {
  // As their values, since a default may be written out. `check_same_adapters` has compared the targets.
  config.lora.alpha = lora_alpha(config.lora);
  config.given.insert("lora.alpha");
  config.given.erase("lora.targets");
  config.model.bias_update_rate = bias_update_rate(config);
  config.given.insert("model.bias_update_rate");
  return compared_settings(with_explicit_decay(std::move(config)));
}

/// "optimizer.lr from 0.1 to 0.2", for each key that changes the numbers.
Texts changed_settings(const SavedRun& saved, const Job& job) {
  // training.steps may always change, and so may what follows from it, such as the end of the decay.
  const Config unextended = with_options(job.config, {fmt::format("--training.steps={}", saved.config.training.steps)});
  const auto at_saved_steps = deciding_settings(unextended);
  const auto before = deciding_settings(saved.config);

  Texts changes;
  const auto note = [&](std::string_view key, const std::string& from, const std::string& to) {
    if (from != to) changes.push_back(fmt::format("{} from {} to {}", key, from, to));
  };
  nlohmann::json of_either = saved.model.adjustable;
  of_either.update(job.model.adjustable);
  for (const auto& item : of_either.items()) {
    const auto text_in = [&](const Model& model) {
      return model.adjustable.value(item.key(), nlohmann::json()).dump();
    };
    note(item.key(), text_in(saved.model), text_in(job.model));
  }
  for (const auto& [key, value] : deciding_settings(job.config)) {
    // A value that the run had set does not follow from training.steps, even if the two were equal.
    const bool left_out = saved.config.given.contains(key) && !unextended.given.contains(key);
    if (left_out || at_saved_steps.at(key) != before.at(key)) note(key, before.at(key), value);
  }
  if (saved.config.training.reproducible && job.config.training.reproducible) {
    const auto device = [](bool on_gpus) { return on_gpus ? "cuda" : "cpu"; };
    note("a reproducible run's job.device", device(saved.on_gpus),
         device(job.config.on_gpus() || uses_gpus(job.config)));
  }
  return changes;
}

std::string describe_new_data(const DataRecord& before, const DataRecord& now) {
  const auto packing = [](const DataRecord& record) { return record.packed ? "records" : "stream"; };
  if (before.checksum == now.checksum) {
    if (before.packed != now.packed) return fmt::format("data.packing from {} to {}", packing(before), packing(now));
    if (before.mix.has_weights() != now.mix.has_weights())
      return fmt::format("data.weights from {} to {}", describe_weights(before.mix), describe_weights(now.mix));
    if (before.mix.ends != now.mix.ends) return "the places where the entries of data.path end";
    if (before.fraction == now.fraction) return "the places where the records of data.path end";
    return fmt::format("validation.fraction from {} to {}", before.fraction, now.fraction);
  }
  const std::string count = before.tokens > 0 && before.tokens != now.tokens
                                ? fmt::format("from {} tokens to {}", before.tokens, now.tokens)
                                : "to other tokens";
  return fmt::format("the data of data.path {}", count);
}

/// The cursor, in samples of the job's length, that is as far into the data as the saved run's was.
int64_t cursor_for_new_length(const SavedRun& saved, Job& job, Texts& report) {
  const int64_t old_length = saved.config.training.seq_len;
  const int64_t length = job.config.training.seq_len;
  data::Mixture& samples = job.corpus.training;
  const int64_t old_epoch = (samples.token_count() - 1) / old_length;
  const int64_t token = ((saved.cursor % old_epoch) * old_length) + job.corpus.record.shift;
  const bool in_order = !job.config.data.shuffle;
  samples.set_shift(job.corpus.record.shift = in_order ? token % length : 0);
  report.push_back(fmt::format("With the new length, the run continues at the same token of its epoch, {}{}.", token,
                               in_order ? "" : ", in a new shuffled order"));
  return ((saved.cursor / old_epoch) * samples.per_epoch()) + (token / length);
}

/// The cursor that is as far into its epoch as the saved run's was, now that the records are packed into other samples.
int64_t cursor_for_new_packing(const SavedRun& saved, Job& job, Texts& report) {
  const int64_t before = saved.data.packed_samples;
  const int64_t now = job.corpus.training.per_epoch();
  const int64_t done = saved.cursor % before;
  if (done > 0) {
    report.push_back(
        fmt::format("With the new length, the records are packed anew. The run continues {}% into its epoch, which may "
                    "repeat some records and miss others.",
                    100 * done / before));
  }
  return ((saved.cursor / before) * now) + (done * now / before);
}

/// Checkpoints that the user asked to keep are given up only on a request that is at least as direct.
void inherit_keep(const Config& saved, Config& config) {
  constexpr const char* kKey = "checkpoint.keep";
  const int64_t before = saved.checkpoint.keep;
  const int64_t now = config.checkpoint.keep;
  const auto directness = [&](const Config& job) {
    // A torchtitan job has this key whether or not its file does.
    return job.overridden.contains(kKey) ? 2 : int{job.given.contains(kKey) && !job.from_torchtitan};
  };
  if (now == 0 || (before != 0 && before <= now) || directness(config) >= directness(saved)) return;
  config.checkpoint.keep = before;
  if (saved.overridden.contains(kKey)) config.overridden.insert(kKey);
  config.notices.push_back(
      fmt::format("the run keeps its {0} = {1}; to keep fewer checkpoints, pass --{0} {2}", kKey, before, now));
}

}  // namespace

void check_output_is_no_input(const Config& config) {
  const Config::Path& output = config.job.output;
  if (std::error_code absent; exists(output / "config.json", absent)) {
    throw UsageError(
        "job.output '{}' has a config.json, so it is a model's folder, whose weights `braid export` would mistake for "
        "the run's; set job.output to another folder",
        output.string());
  }
  const Config::Path& model = config.model.path;
  const Config::Path checkpoints = output / kCheckpointsFolder;
  if (!is_same_folder(model.parent_path(), checkpoints)) return;
  throw UsageError(
      "model.path '{}' is a checkpoint in job.output, where the job would resume the newest checkpoint and delete old "
      "ones; to start a new run from it, set another job.output",
      model.string());
}

void check_output_is_meant(const Config& config) {
  const Config::Path folder = config.job_file.parent_path();
  if (config.job_file.filename() != report::kSettingsFile || config.overridden.contains("job.output")) return;
  if (is_same_folder(folder, config.job.output) || Checkpoints::steps(folder / kCheckpointsFolder).empty()) return;
  throw UsageError(
      "'{}' belongs to the run in its own folder, but its job.output is '{}'. Say which folder you mean; to resume "
      "that run, pass --job.output '{}'",
      config.job_file.string(), config.job.output.string(), folder.string());
}

std::string chosen_dtype(const Config& config, const std::optional<SavedRun>& saved) {
  return saved && config.training.dtype == "auto" ? saved->config.dtype() : config.dtype();
}

void pin_reproducible_microbatch(Config& config, const std::optional<SavedRun>& saved) {
  if (!config.training.reproducible || config.training.microbatch > 0) return;
  const auto batch = [](const Config& job) {
    return std::tuple(job.training.reproducible, job.training.seq_len, job.training.global_batch);
  };
  config.training.microbatch =
      chosen_microbatch(saved && batch(saved->config) == batch(config) ? saved->config : config);
  config.given.insert("training.microbatch");
}

bool keeps_lr_schedule(const Config& config, const SavedRun& saved) {
  const auto shape = [](const Config& job) {
    const auto optimizer = with_explicit_decay(job).optimizer;
    return std::tuple(optimizer.warmup_steps, optimizer.decay_steps, optimizer.decay_end, job.optimizer.min_lr_factor);
  };
  return shape(config) == shape(saved.config);
}

void adopt_saved_model(const SavedRun& saved, const Config& config, Model& model, std::string& origin,
                       TokenizerFiles& tokenizer) {
  Texts differences;
  for (const auto& item : model.shape.items()) {
    const nlohmann::json before = saved.model.shape.value(item.key(), item.value());
    if (before != item.value())
      differences.push_back(fmt::format("{} {}, not {}", item.key(), before.dump(), item.value().dump()));
  }
  const bool is_the_run_itself = is_same_folder(config.model.path, config.job.output);
  if (!is_the_run_itself && !saved.started_from(model, origin)) {
    differences.emplace_back(model.folder.empty() ? "first weights from a model.path, which this job lacks"
                                                  : "other first weights than those of model.path");
  }
  if (!tokenizer.empty() && !saved.model.tokenizer.empty() && !has_saved_tokenizer(saved, config, model, tokenizer)) {
    differences.push_back(
        fmt::format("another tokenizer than {}", config.data.tokenizer.empty() ? "model.path's" : "data.tokenizer"));
  }
  if (!differences.empty() && !is_same_folder(saved.folder.parent_path(), config.job.output / kCheckpointsFolder)) {
    throw UsageError(
        "'{}' is a checkpoint of another model, with {}; use the job file of its run, which is the {} there",
        saved.folder.string(), fmt::join(differences, "; "), report::kSettingsFile);
  }
  if (!differences.empty()) {
    throw UsageError(
        "'{0}' holds checkpoints of another model, with {1}. To start a new run, set another job.output; to resume "
        "that one with its own model, pass --model.path '{0}'",
        config.job.output.string(), fmt::join(differences, "; "));
  }
  if (is_the_run_itself) origin = saved.origin;
  if (tokenizer.empty() || (saved.data.rules != data::Rules::Current && !saved.model.tokenizer.empty()))
    tokenizer = saved.model.tokenizer;
  model.raise_context(saved.model.context);
}

void find_resumption(const SavedRun& saved, Job& job) {
  Resumption& resumption = job.resumption.emplace(saved.step, saved.cursor, saved.folder, saved.is_other_run,
                                                  saved.branched_from, saved.last_metrics);
  const MixRecord& before = saved.data.mix;
  MixRecord& mix = job.corpus.record.mix;
  mix.removed = before.removed;
  if (!job.corpus.continues_saved_run) {
    resumption.cursor = 0;
    const int64_t known = continue_known_sources(before, saved.cursor, mix, job.corpus.training);
    resumption.report.push_back(
        known == 0 ? "The data is new, so the run starts at its beginning."
                   : fmt::format("Sources that the run has had before, and that continue where they were: {} of {}.",
                                 known, mix.ids.size()));
  } else if (mix.has_weights() || std::ranges::any_of(before.order.taken, std::identity())) {
    resumption.cursor = continue_sources(before, saved.cursor, mix, job.corpus.training);
    if (mix.samples != before.samples) {
      resumption.report.emplace_back(
          "With the new length, each source continues as far into its epoch as it was, which may repeat some tokens "
          "and miss others.");
    }
  } else if (saved.config.training.seq_len != job.config.training.seq_len) {
    resumption.cursor =
        (job.corpus.record.packed ? cursor_for_new_packing : cursor_for_new_length)(saved, job, resumption.report);
  }
  mix.order = job.corpus.training.order();
}

void check_changes(const SavedRun& saved, Job& job) {
  Config& config = job.config;
  Texts changes = changed_settings(saved, job);
  if (!job.corpus.continues_saved_run) changes.push_back(describe_new_data(saved.data, job.corpus.record));
  if (const MixRecord &before = saved.data.mix, &now = job.corpus.record.mix;
      job.corpus.continues_saved_run && now.has_weights() && before.order.sums != now.order.sums)
    changes.push_back(fmt::format("data.weights from {} to {}", describe_weights(before), describe_weights(now)));
  if (saved.config.optimizer.name != config.optimizer.name) {
    throw UsageError(
        "'{0}' holds the state of optimizer.name = {1}, which no resumed run or branch can change. To start a new run "
        "from its weights, set another job.output, and pass --model.path '{0}'",
        saved.folder.string(), saved.config.optimizer.name);
  }
  if (!changes.empty() && !config.job.allow_changes) {
    throw UsageError(
        "'{}' holds checkpoints of another run: this job changes {}. To start a new run, set another job.output; to "
        "resume that one with these changes, pass --job.allow_changes true",
        config.job.output.string(), fmt::join(changes, ", "));
  }

  Texts report;
  const int64_t old_steps = saved.config.training.steps;
  if (old_steps != config.training.steps)
    changes.push_back(fmt::format("training.steps from {} to {}", old_steps, config.training.steps));
  if (saved.config.training.reproducible && config.training.reproducible) {
    const auto note = [&](const char* key, int64_t before, int64_t now) {
      if (before != now) changes.push_back(fmt::format("{} from {} to {}, which gives other bits", key, before, now));
    };
    note("training.microbatch", chosen_microbatch(saved.config), config.training.microbatch);
    note("parallel.cp", saved.config.parallel.cp, config.parallel.cp);
    note("parallel.tp", saved.config.parallel.tp, config.parallel.tp);
    note("parallel.ep", saved.config.parallel.ep, config.parallel.ep);
  }
  if (!changes.empty()) report.push_back(fmt::format("Changed: {}.", fmt::join(changes, ", ")));
  if (const double before = learning_rate(saved.config, saved.step), now = learning_rate(config, saved.step);
      before != now) {
    report.push_back(fmt::format("The learning rate was {:.3g} at step {}, where the new schedule has {:.3g}.", before,
                                 saved.step, now));
  }
  Texts& sentences = job.resumption.value().report;
  sentences.insert(sentences.begin(), report.begin(), report.end());
  if (!saved.is_other_run) inherit_keep(saved.config, config);
  config.notices.insert(config.notices.end(), saved.notices.begin(), saved.notices.end());
  if (job.corpus.record.rules != data::Rules::Current)
    config.notices.emplace_back("the run began under braid 0.1, and keeps that release's choice of files and tokens");
}

}  // namespace braid::train
