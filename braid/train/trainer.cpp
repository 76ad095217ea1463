#include <braid/comm/init.h>
#include <braid/data_parallel/exact_sums.h>
#include <braid/optim/clip.h>
#include <braid/train/batches.h>
#include <braid/train/trainer.h>
#include <braid/train/weights.h>

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numbers>

namespace braid::train {
namespace {

double reduced(double value, const Group& group, Reduce reduce) {
  const at::Tensor tensor = at::scalar_tensor(value, at::kDouble);
  group.all_reduce(tensor, reduce).wait();
  return tensor.item<double>();
}

/// Not from getrusage, whose peak may be that of the process that started this one.
double peak_resident_mb() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kilobytes = 0;
  status >> kilobytes;
  return kilobytes / 1024;
}

double tokens_per_step(const Config& config) {
  return static_cast<double>(config.training.global_batch * config.training.seq_len);
}

std::string describe_data(const Job& job) {
  const Config& config = job.config;
  constexpr int64_t kLookedAt = 4096;
  std::vector<int64_t> start(std::min(kLookedAt, job.corpus.training.token_count()));
  job.corpus.training.tokens().read(0, start);
  return fmt::format("{} tokens (their start hashes to {:.8}) in samples of {}, {}", job.corpus.training.token_count(),
                     detail::checksum(fmt::to_string(fmt::join(start, " "))), config.training.seq_len,
                     config.data.shuffle ? fmt::format("shuffled by seed {}", config.job.seed) : "in order");
}

/// Saves `text`, and loads into `loaded` if there is one.
State::Entry text_entry(const std::string& text, std::string* loaded = nullptr) {
  at::Tensor bytes = at::from_blob(const_cast<char*>(text.data()), {std::ssize(text)}, at::kByte).clone();
  return {[bytes] { return bytes; },
          [loaded](const at::Tensor& saved) {
            if (loaded != nullptr) loaded->assign(static_cast<const char*>(saved.const_data_ptr()), saved.nbytes());
          }};
}

}  // namespace

Group join_job(const Config& config) {
  InitOptions options{.timeout = std::chrono::duration<double>(config.parallel.timeout),
                      .threads = static_cast<int>(config.parallel.threads)};
  if (config.parallel.backend == "shm") options.backend = Backend::Shm;
  if (config.parallel.backend == "gloo") options.backend = Backend::Gloo;
  return init(options);
}

double learning_rate(const Config& config, int64_t step) {
  const auto& optimizer = config.optimizer;
  const int64_t warmup = optimizer.warmup_steps;
  if (step <= warmup) return optimizer.lr * (static_cast<double>(step) / static_cast<double>(warmup));

  const double progress = static_cast<double>(step - warmup - 1) / static_cast<double>(config.training.steps - warmup);
  double fallen = 0;
  if (optimizer.decay == "linear") fallen = progress;
  if (optimizer.decay == "sqrt") fallen = std::sqrt(progress);
  if (optimizer.decay == "cosine") fallen = (1 - std::cos(std::numbers::pi * progress)) / 2;
  return optimizer.lr * (1 - (fallen * (1 - optimizer.min_lr_factor)));
}

Trainer::Trainer(const Job& job, const Group& world)
    : job_(job),
      mesh_(make_mesh(job.config, world)),
      data_ranks_(mesh_[{"dp_replicate", "dp_shard"}]),
      pipeline_(apply_layout(job.config, job.model, job.layout, mesh_)),
      parameters_(pipeline_.parameters()),
      optimizer_(parameters_, {.beta1 = job.config.optimizer.beta1,
                               .beta2 = job.config.optimizer.beta2,
                               .eps = job.config.optimizer.eps,
                               .weight_decay = job.config.optimizer.weight_decay}) {}

void Trainer::start() { give_first_weights(job_.model, job_.config.job.seed, parameters_); }

State Trainer::state() {
  State state;
  state.add(parameters_).add(optimizer_).add("trainer.step", steps_).add("trainer.cursor", cursor_);
  state.add("trainer.data", text_entry(describe_data(job_), &loaded_data_));
  state.add(kSavedOrigin, text_entry(job_.origin));
  state.add(kSavedSettings, text_entry(job_.model.settings.dump()));
  state.add(
      kSavedTokenizer,
      text_entry(nlohmann::json(job_.corpus.tokenizer).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
  return state;
}

std::string Trainer::earlier_data() const { return loaded_data_ == describe_data(job_) ? "" : loaded_data_; }

double Trainer::count_targets(const std::vector<Batch>& microbatches) const {
  int64_t count = 0;
  for (const Batch& microbatch : microbatches) count += valid_targets(microbatch);
  return reduced(static_cast<double>(count), data_ranks_, Reduce::Sum);
}

double Trainer::sum_losses(const StepResult& result) const {
  // Doubles add multiples of this exactly, and so in any order. A microbatch's loss of 1 or more is one already.
  constexpr double kGrid = 0x1p-23;
  double sum = 0;
  if (mesh_["tp"].rank() == 0) {
    for (const at::Tensor& loss : result.losses) sum += std::round(loss.item<double>() / kGrid) * kGrid;
  }
  return reduced(sum, mesh_.world(), Reduce::Sum);
}

double Trainer::validate() {
  const Config& config = job_.config;
  const data::Samples& samples = job_.corpus.validation.value();
  const int64_t count = job_.corpus.validation_samples;
  double loss = 0;
  double targets = 0;
  for (const Layer& layer : pipeline_.layers()) layer.module().eval();
  for (int64_t done = 0; done < count; done += config.training.global_batch) {
    const auto microbatches =
        read_microbatches(job_, samples, {done, std::min(config.training.global_batch, count - done)}, data_ranks_);
    targets += count_targets(microbatches);
    loss += sum_losses(pipeline_.evaluate_microbatches(microbatches, {.loss = StepOptions::Loss::Sum}));
  }
  for (const Layer& layer : pipeline_.layers()) layer.module().train();
  return loss / targets;
}

Metrics Trainer::step(const std::function<void()>& inspect) {
  const auto start = std::chrono::steady_clock::now();
  const Config& config = job_.config;
  const auto microbatches =
      read_microbatches(job_, job_.corpus.training, {cursor_, config.training.global_batch}, data_ranks_);
  cursor_ += config.training.global_batch;
  const double counted = count_targets(microbatches);
  const double targets = std::max(counted, 1.0);
  const StepResult result =
      pipeline_.step_microbatches(microbatches, {.loss = StepOptions::Loss::Sum, .loss_scale = 1 / targets});
  Metrics metrics{.step = ++steps_, .loss = sum_losses(result) / targets, .has_targets = counted > 0};
  metrics.grad_norm =
      (config.training.reproducible ? round_exact_gradients : gradient_norm)(parameters_, mesh_.world());
  if (inspect) inspect();
  if (!std::isfinite(metrics.loss) || !std::isfinite(metrics.grad_norm)) {
    throw Error("step {} has a loss of {} and a gradient norm of {}; lower optimizer.lr, or check the first weights",
                steps_, metrics.loss, metrics.grad_norm);
  }

  optimizer_.options().lr = metrics.lr = learning_rate(config, steps_);
  optimizer_.step(config.training.max_norm > 0 ? clip_factor(metrics.grad_norm, config.training.max_norm) : 1);
  optimizer_.zero_grad();

  // This also waits for the slowest rank, so the time is the whole job's.
  metrics.peak_memory_mb = reduced(peak_resident_mb(), mesh_.world(), Reduce::Max);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  metrics.tokens_per_second = tokens_per_step(config) / seconds.count();
  return metrics;
}

}  // namespace braid::train
