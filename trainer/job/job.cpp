#include "job/job.h"

#include "chat/templates.h"
#include "config/lr_schedule.h"
#include "hub/end_tokens.h"
#include "hub/locate.h"
#include "job/branch.h"
#include "job/check.h"
#include "job/data_files.h"
#include "job/resume.h"

#include <algorithm>

namespace braid::train {
namespace {

/// The run whose checkpoint stands in for a model or a tokenizer on the hub.
const SavedRun& standing_in(const std::optional<SavedRun>& saved, const HubSource& source) {
  if (saved) return *saved;
  throw UsageError("the checkpoint '{}' is damaged; restore it, or set another job.output", source.folder.string());
}

Model fitting_model(const Config& config, const std::optional<SavedRun>& saved) {
  Model model = config.hub.model.from_checkpoint ? standing_in(saved, config.hub.model).model : make_model(config);
  if (config.hub.model.from_checkpoint) model.raise_context(model.decoder.seq_len = config.training.seq_len);
  if (model.context_is_limit && config.training.seq_len > model.context) {
    throw UsageError("training.seq_len is {}, but the model has {} positions; lower it to that",
                     config.training.seq_len, model.context);
  }
  return model;
}

/// The tokenizer of data.tokenizer, or else the model's own. Empty if there is neither.
TokenizerFiles named_tokenizer(Config& config, const Model& model, const std::optional<SavedRun>& saved) {
  if (config.data.tokenizer.empty()) return model.tokenizer;
  if (config.hub.tokenizer.from_checkpoint) return standing_in(saved, config.hub.tokenizer).model.tokenizer;
  TokenizerFiles files = naming_key("data.tokenizer", [&] { return read_tokenizer_files(config.tokenizer_path()); });
  if (!model.tokenizer.empty() && !same_vocabulary(files, model.tokenizer))
    config.notices.emplace_back("data.tokenizer gives other tokens than the tokenizer of model.path, and replaces it");
  for (const std::string& notice : tokenizer_notices(files)) config.notices.push_back("data.tokenizer: " + notice);
  return files;
}

void check_learning_rates(Config& config, const std::optional<SavedRun>& saved) {
  if (saved && keeps_lr_schedule(config, *saved)) return;
  std::ranges::move(check_lr_schedule(config), std::back_inserter(config.notices));
}

/// Sets training.steps to the step at which training.epochs ends.
void count_steps(Job& job) {
  constexpr int64_t kMostSteps = 1'000'000'000;
  const Resumption start = job.resumption.value_or(Resumption());
  auto& training = job.config.training;
  training.steps = start.step + steps_to_last_epoch(job.config, job.corpus.training.per_epoch(), start.cursor);
  if (training.steps <= kMostSteps) return;
  throw UsageError("training.epochs = {} takes {} steps, but a run has at most {}; lower it", training.epochs,
                   training.steps, kMostSteps);
}

}  // namespace

Job Job::open(Config config, RunCache& cache, const std::optional<SavedRun>& saved,
              const std::optional<SavedRun>& divided_as) {
  check_settings(config);
  config.job.allow_changes |= saved && saved->is_other_run;
  config.training.dtype = chosen_dtype(config, saved);
  pin_reproducible_microbatch(config, saved);
  const bool counts_epochs = config.training.epochs > 0;
  if (!counts_epochs) check_learning_rates(config, saved);
  Model model = fitting_model(config, saved);
  model.decoder.z_loss = config.training.z_loss;
  std::string origin = config.hub.model.from_checkpoint
                           ? standing_in(saved, config.hub.model).origin
                           : naming_key("model.path", [&] { return origin_of(model, cache); });
  TokenizerFiles tokenizer = named_tokenizer(config, model, saved);
  if (saved) adopt_saved_model(*saved, config, model, origin, tokenizer);
  if (!config.data.chat_template.empty()) {
    tokenizer = naming_key("data.chat_template", [&] {
      return chat::with_chat_template(tokenizer.empty() ? byte_tokenizer_files() : tokenizer,
                                      locate_tokenizer(config.data.chat_template));
    });
  }
  Layout layout = plan_layout(config, model);
  if (layout.degrees.shard_ranks() == 1 &&
      (config.parallel.accumulation == "reduced" || config.parallel.accumulation == "sharded" ||
       config.parallel.reshard_after_forward == "true")) {
    config.notices.emplace_back(
        "parallel.accumulation and parallel.reshard_after_forward have no effect, since parallel.dp_shard is 1");
  }
  Corpus corpus = Corpus::open(config, model, tokenizer, saved ? saved : divided_as, cache);
  if (corpus.record.packed && config.data.document_mask)
    config.notices.emplace_back(
        "data.document_mask has no effect, since packed records always attend only to themselves");
  if (!same_vocabulary(model.tokenizer, corpus.tokenizer))
    forget_replaced_tokens(model, corpus.tokenizer, /*keeps_padding=*/saved && saved->model.decoder.padding_token);

  Job job{std::move(config), std::move(model), std::move(origin), std::move(layout), std::move(corpus)};
  if (saved) find_resumption(*saved, job);
  if (!saved && !job.config.job.branch_from.empty())
    job.config.notices.emplace_back("job.branch_from is for training; this command takes the job from its first step");
  if (counts_epochs) {
    count_steps(job);
    check_learning_rates(job.config, saved);
  }
  if (saved && saved->is_other_run) check_branch(*saved, job.config);
  if (saved) check_changes(*saved, job);
  job.config.job.allow_changes = false;  // The permission is for this start, and is not passed on in resolved.toml.
  return job;
}

std::vector<std::string> Job::notices() const {
  std::vector<std::string> all = config.notices;
  all.insert(all.end(), model.notices.begin(), model.notices.end());
  for (const DataNotice& notice : corpus.notices) all.push_back(notice.text);
  return all;
}

}  // namespace braid::train
