#include "run/verify.h"

#include <braid/ops/ops.h>

#include "hub/adapters.h"
#include "hub/weights.h"
#include "job/batches.h"
#include "job/gpus.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "plan/fit.h"
#include "plan/plan.h"
#include "run/commands.h"
#include "run/progress.h"
#include "support/console.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace braid::train {
namespace {

void print_worst(const std::map<std::string, double>& worst, double tolerance) {
  constexpr size_t kLeastShown = 5;
  constexpr size_t kMostShown = 20;
  std::vector<std::pair<std::string, double>> rows(worst.begin(), worst.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second; });
  detail::say("\nrelative error  parameter\n");
  for (size_t i = 0; i < std::min(rows.size(), kMostShown) && (i < kLeastShown || rows[i].second > tolerance); ++i) {
    detail::say("{:14.1e}  {}{}\n", rows[i].second, rows[i].first, rows[i].second > tolerance ? "  MISMATCH" : "");
  }
}

Job open_for_verifying(const Config& config, const Group& world) {
  BorrowedCache borrowed;
  if (world.rank() == 0) borrowed.borrow(config.job.output);
  return open_on_all_ranks(config, world, borrowed.cache, [&](RunCache& cache) { return Job::open(config, cache); });
}

}  // namespace

bool StepComparison::agrees(double tolerance) const {
  const auto near = [tolerance](double ours, double plain) {
    return std::abs(ours - plain) <= tolerance * std::abs(plain);
  };
  return near(loss, plain_loss) && near(norm, plain_norm) && errors.front().relative <= tolerance &&
         (routing_errors.empty() || routing_errors.front().relative <= tolerance);
}

double verify_tolerance(const Config& config) {
  if (config.verify.tolerance > 0) return config.verify.tolerance;
  return config.dtype() == "float32" ? 1e-4 : 1e-1;
}

Verifier::Verifier(const Job& job, const Group& world) : job_(job), world_(world), trainer_(job, world) {
  trainer_.initialize();
  if (world.rank() == 0) plain_ = with_adapters(job.model.layers(), job.model, job.config);
  routing_.emplace(job, world, plain_, verify_tolerance(job.config));
  if (world.rank() != 0) return;
  give_first_weights(job.model, job.config.job.seed, braid::parameters(plain_), router_biases(plain_));
}

// The reference ends in logits, and takes ATen's cross-entropy of them. It runs in pieces only so that the activations
// fit, and those pieces are not the job's microbatches.
double Verifier::plain_backward(int64_t cursor) const {
  constexpr int64_t kTokens = 2048;
  const ops::PlainScope plain;
  const int64_t piece = std::max<int64_t>(kTokens / job_.config.training.seq_len, 1);
  const Range samples = job_.batch_at(cursor);
  const Batch all = read_batch(job_, job_.corpus.training, samples);
  double loss = 0;
  for (Batch& batch : split_batch(all, static_cast<int>((samples.length + piece - 1) / piece))) {
    const at::Tensor logits = forward(plain_, batch.inputs, batch.named)[0];
    const auto targets = static_cast<double>(std::max<int64_t>(valid_targets(all), 1));
    const at::Tensor term =
        at::cross_entropy_loss(logits.flatten(0, 1), batch.named.at(kTargets).flatten(), {}, at::Reduction::Sum) /
        targets;
    at::Tensor added = batch.named.contains(kAddedLoss) ? batch.named.at(kAddedLoss) : at::zeros({});
    if (const double z_loss = job_.config.training.z_loss; z_loss > 0)
      added = added + (z_loss * (logits.logsumexp(-1).square() * batch.named.at(kTargets).ne(ops::kIgnoreIndex)).sum());
    (term + (added / targets)).backward();
    loss += term.item<double>();
  }
  return loss;
}

StepComparison Verifier::step() {
  const Parameters reference = trainable(braid::parameters(plain_));
  const at::Tensor plain = at::zeros({2}, at::kDouble);  // The loss, and the square of the norm.
  const int64_t cursor = trainer_.cursor();
  StepComparison comparison;
  routing_->watch_job(job_.batch_at(cursor));
  const Metrics metrics = trainer_.step([&] {
    routing_->watch_reference();
    if (world_.rank() == 0) plain[0] = plain_backward(cursor);
    for (const Parameter& parameter : reference) {
      if (parameter.local().grad().defined()) plain[1] += parameter.local().grad().to(at::kDouble).square().sum();
    }
    world_.broadcast(plain, 0).wait();
    comparison.errors = compare_gradients(parameters(), reference, world_);
  });
  comparison.routing_errors = routing_->finish(metrics, trainer_.biases());
  comparison.plain_loss = plain[0].item<double>();
  comparison.plain_norm = plain[1].sqrt().item<double>();
  comparison.loss = metrics.loss;
  comparison.norm = metrics.grad_norm;

  for (const Parameter& parameter : reference) parameter.local().mutable_grad().reset();
  copy_to_reference(parameters(), reference, world_);
  return comparison;
}

void check_local_job(const Config& config) {
  check_memory(open_for_verifying(without_planned_layout(with_hub_inputs(config, Purpose::Start)), Group()));
}

void verify(const Config& config) {
  const Group world = join_job(config);
  Config inputs = with_hub_inputs(with_gpus(config, world), Purpose::Start, world);
  // The rounding of bfloat16 would hide an error of several percent.
  if (inputs.training.dtype == "auto") inputs.training.dtype = "float32";
  Job job = open_for_verifying(with_planned_layout(inputs, world), world);
  fit_microbatch(job);
  const bool prints = world.rank() == 0;
  const double tolerance = verify_tolerance(job.config);
  Verifier verifier(job, world);
  if (prints) {
    print_summary(job, summary(job, world));
    detail::say("\nstep       loss  one process       norm  one process  worst gradient\n");
  }

  std::map<std::string, double> worst;
  size_t gradients = 0;
  bool agrees = true;
  for (int64_t step = 1; step <= config.verify.steps; ++step) {
    const StepComparison found = verifier.step();
    agrees &= found.agrees(tolerance);
    for (const auto& errors : {found.errors, found.routing_errors}) {
      for (const auto& [name, relative] : errors) worst[name] = std::max(worst[name], relative);
    }
    gradients = found.errors.size();
    if (!prints) continue;
    detail::say("{:4}  {:9.6f}  {:11.6f}  {:9.6f}  {:11.6f}  {:14.1e}\n", step, found.loss, found.plain_loss,
                found.norm, found.plain_norm, found.errors.front().relative);
  }
  if (!prints) return;
  print_worst(worst, tolerance);
  if (!agrees) {
    throw Error(
        "this layout differs from one process by more than verify.tolerance = {:g}{}", tolerance,
        job.config.dtype() == "float32"
            ? ""
            : ". The one process computes in float32; add --training.dtype float32 to tell a fault from rounding");
  }
  detail::say("\nThe loss, the norm{} and all {} gradients agree with one process within {:g}.\n",
              job.model.decoder.experts ? ", the routing" : "", gradients, tolerance);
}

}  // namespace braid::train
