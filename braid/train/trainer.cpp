#include <braid/ops/ops.h>
#include <braid/optim/clip.h>
#include <braid/train/trainer.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numbers>

namespace braid::train {
namespace {

/// Rank `data_ranks.rank()`'s part of the global batch that begins at `cursor`.
std::vector<Batch> read_microbatches(const Job& job, int64_t cursor, const Group& data_ranks) {
  const int64_t length = job.config.training.seq_len;
  const auto first_sample = [&](int rank) { return job.config.training.global_batch * rank / data_ranks.size(); };
  const int64_t first = first_sample(data_ranks.rank());
  const at::Tensor share = at::empty({first_sample(data_ranks.rank() + 1) - first, length + 1}, at::kLong);
  job.samples.read(cursor + first, {share.data_ptr<int64_t>(), static_cast<size_t>(share.numel())});

  std::vector<Batch> microbatches;
  for (const at::Tensor& rows : share.tensor_split(job.layout.microbatches)) {
    if (rows.size(0) > 0) {
      microbatches.push_back({{rows.narrow(1, 0, length).contiguous()}, {rows.narrow(1, 1, length).contiguous()}});
    } else {
      // A rank that is short of samples must still join every collective, so it runs one that counts for nothing.
      microbatches.push_back(
          {{at::zeros({1, length}, at::kLong)}, {at::full({1, length}, ops::kIgnoreIndex, at::kLong)}});
    }
  }
  return microbatches;
}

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

}  // namespace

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

double Trainer::accumulate_gradients() {
  const StepResult result =
      pipeline_.step_microbatches(read_microbatches(job_, cursor_, data_ranks_),
                                  {.loss = StepOptions::Loss::Sum, .loss_scale = 1 / tokens_per_step(job_.config)});
  cursor_ += job_.config.training.global_batch;
  return reduced(result.loss.item<double>(), data_ranks_, Reduce::Sum);
}

Metrics Trainer::step() {
  const auto start = std::chrono::steady_clock::now();
  const Config& config = job_.config;
  Metrics metrics{.step = ++steps_, .loss = accumulate_gradients()};
  metrics.grad_norm = gradient_norm(parameters_, mesh_.world());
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
