#include "run/trainer.h"

#include <braid/comm/init.h>
#include <braid/models/router.h>
#include <braid/monitor/timeline.h>
#include <braid/nn/precision.h>
#include <braid/optim/clip.h>

#include "config/lr_schedule.h"
#include "hub/adapters.h"
#include "hub/base_model.h"
#include "job/balancing.h"
#include "job/batches.h"
#include "job/join.h"
#include "run/expert_loads.h"
#include "run/utilisation.h"
#include "support/memory.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace braid::train {
namespace {

double peak_bytes(at::Device device) {
  if (!device.is_cuda()) return detail::peak_resident_bytes();
  return static_cast<double>(
      at::getDeviceAllocator(device.type())->getDeviceStats(device.index()).reserved_bytes[0].peak);
}

bool is_finite(const at::Tensor& tensor) {
  return !tensor.defined() || std::isfinite(tensor.sum().item<double>()) || tensor.isfinite().all().item<bool>();
}

std::vector<RankLoad> gather_loads(RankLoad own, const Group& world) {
  constexpr int64_t kNumbers = sizeof(RankLoad) / sizeof(double);
  const at::Tensor all = at::empty({world.size(), kNumbers}, at::kDouble);
  auto* const loads = static_cast<RankLoad*>(all.data_ptr());
  loads[world.rank()] = own;
  world.all_gather(all, all[world.rank()]).wait();
  return {loads, loads + world.size()};
}

bool has_overflowed(const Optimizer::Slot& slot) {
  return !is_finite(slot.parameter.local()) ||
         !std::ranges::all_of(slot.state, [](const auto& item) { return is_finite(item.second); });
}

/// Whether the job's model is a checkpoint of its own LoRA run, of which the job needs the frozen weights.
bool stands_for_its_base(const Job& job) {
  return job.resumption && job.model.saved_adapters && job.model.saved_adapters->base.checksum == job.origin;
}

/// Saves `text`, and loads nothing.
State::Entry text_entry(const std::string& text) {
  at::Tensor bytes = at::from_blob(const_cast<char*>(text.data()), {std::ssize(text)}, at::kByte).clone();
  return {[bytes] { return bytes; }, [](const at::Tensor& /*saved*/) {}};
}

}  // namespace

Trainer::Trainer(const Job& job, const Group& world)
    : job_(job),
      mesh_(job.layout.make_mesh(world)),
      data_ranks_(Layout::data_group(mesh_)),
      token_ranks_(job.layout.degrees.cp > 1 ? mesh_[{"dp_replicate", "dp_shard", "cp"}] : data_ranks_),
      loader_(job, job.corpus.training, data_ranks_),
      model_(apply_layout(job.config, job.model, job.layout, mesh_)),
      parameters_(trainable(model_.pipeline.parameters())),
      optimizers_(job, model_.pipeline, world),
      bad_steps_(job.config) {
  if (const std::optional<double> peak = peak_flops(job.config)) peak_tokens_per_second_ = *peak / flops_per_token(job);
  if (job.config.lora.rank > 0) load_frozen_weights();
}

void Trainer::load_frozen_weights() {
  const Parameters all = model_.pipeline.parameters();
  const NamedTensors biases = router_biases(model_.pipeline.layers());
  if (!stands_for_its_base(job_)) return give_first_weights(job_.model, job_.config.job.seed, all, biases);
  std::optional<BaseModel> base;
  without_timeout(mesh_.world(), [&] { base.emplace(job_.model); });
  load_weights(std::bind_front(&BaseModel::read, &*base), all, biases);
}

void Trainer::initialize() {
  if (job_.config.lora.rank == 0)
    give_first_weights(job_.model, job_.config.job.seed, parameters_, router_biases(model_.pipeline.layers()));
}

void Trainer::start() {
  if (job_.resumption) {
    load_checkpoint(state(), job_.resumption->folder, mesh_.world());
    seek(job_.resumption->cursor);
  } else {
    initialize();
  }
  if (job_.config.lora.rank == 0) return;
  without_timeout(mesh_.world(), [&] {
    if (mesh_.world().rank() == 0) keep_base_model(job_.model, job_.origin, job_.config.job.output);
  });
}

NamedTensors Trainer::biases() const { return braid::router_biases(model_.pipeline.layers()); }

State Trainer::state_at_failure() {
  for (const Optimizer::Slot* slot : optimizers_.slots()) {
    if (last_step_.step > 0 && has_overflowed(*slot)) throw Error("'{}' has overflowed", slot->parameter.name());
  }
  return last_step_.step == 0 ? state() : state().annotate(kMetricsAnnotation, last_step_.to_json().dump());
}

State Trainer::state() {
  State state;
  state.add(parameters_).add(kSavedStep, steps_).add(kSavedCursor, cursor_);
  if (job_.config.lora.rank == 0) {
    for (const auto& [name, bias] : biases()) state.add(name, bias);
  }
  optimizers_.add_to(state);
  bad_steps_.add_to(state);
  state.set_provisional(may_be_diverging());
  state.add(kSavedData, text_entry(job_.corpus.record.to_json()));
  state.add(kSavedOrigin, text_entry(job_.origin));
  state.add(kSavedSettings, text_entry(job_.model.settings.dump()));
  state.add(kSavedTokenizer, text_entry(braid::to_json(job_.corpus.tokenizer)));
  annotate_with_settings(state, job_.config);
  if (job_.resumption && !job_.resumption->branched_from.empty())
    state.annotate(kBranchAnnotation, job_.resumption->branched_from);
  if (job_.corpus.training.tokens().record_kind() == data::RecordKind::Chat) state.annotate(kChatsAnnotation, "true");
  if (job_.config.lora.rank > 0) {
    annotate_with_adapters(
        state, {job_.config.lora, stands_for_its_base(job_) ? job_.model.saved_adapters->base
                                                            : record_of_base(job_.model, job_.origin, job_.config)});
  }
  return state;
}

at::Tensor Trainer::sum_losses(const StepResult& result) const {
  // Doubles add multiples of this exactly, and so in any order. A microbatch's loss of 1 or more is one already.
  constexpr double kGrid = 0x1p-23;
  at::Tensor sum = mesh_["tp"].rank() == 0 && !result.losses.empty()
                       ? at::stack(result.losses).to(at::kDouble).div(kGrid).round().sum() * kGrid
                       : at::zeros({}, at::dtype(at::kDouble).device(mesh_.world().device()));
  mesh_.world().all_reduce(sum).wait();
  return sum;
}

void Trainer::read_results(const StepResult& result, const RoutingLog& routing, Metrics& metrics) const {
  const at::Tensor loss = sum_losses(result);
  const at::Tensor loads = collect_loads(job_.model, routing, mesh_["pp"]);
  const bool is_exact = job_.config.training.reproducible;
  const at::Tensor squares = is_exact ? loss : squared_gradient_norm(parameters_, mesh_.world());
  const at::Tensor all = at::cat({loss.unsqueeze(0), squares.unsqueeze(0), loads}).cpu();
  metrics.loss = all[0].item<double>();
  metrics.grad_norm = is_exact ? round_exact_gradients(parameters_, mesh_.world()) : std::sqrt(all[1].item<double>());
  metrics.routed_blocks = block_loads(job_.model, all.slice(0, 2));
}

std::string Trainer::first_parameter(const std::function<bool(const Optimizer::Slot&)>& is_bad) {
  const std::vector<const Optimizer::Slot*> slots = optimizers_.slots();
  const auto own = std::ranges::find_if(slots, [&](const Optimizer::Slot* slot) { return is_bad(*slot); });
  const auto found = mesh_.world().all_gather_text(own == slots.end() ? "" : (*own)->parameter.name());
  for (const Layer& layer : job_.model.layers()) {
    for (const std::string& name : found) {
      if (name.starts_with(layer.name() + ".")) return name;
    }
  }
  return "";
}

void Trainer::refuse_step(const Metrics& metrics) {
  const std::string name = first_parameter([](const auto& slot) { return !is_finite(slot.parameter.local().grad()); });
  throw StepNotFinite(
      "step {} has a loss of {} and a gradient norm of {}{}. It was not applied{}", metrics.step, metrics.loss,
      metrics.grad_norm,
      name.empty() ? "" : fmt::format(", and the first gradient that is not finite is that of '{}'", name),
      job_.config.training.skip_bad_steps
          ? fmt::format(
                ", and nor were the {} steps before it; resume from an earlier checkpoint with a lower optimizer.lr",
                BadSteps::kMostNotFinite)
          : "; lower optimizer.lr, check the first weights, or set training.skip_bad_steps");
}

void Trainer::check_state_is_finite() {
  const std::string name = first_parameter(has_overflowed);
  if (name.empty()) return;
  throw Error(
      "the update of step {} has overflowed, first in '{}'. It was not saved; lower optimizer.lr, or check that the "
      "first weights are finite",
      steps_, name);
}

double Trainer::validation_loss(const ValidationSet& set, Interruptions& interruptions) {
  const Config& config = job_.config;
  BatchLoader loader(job_, set.samples, data_ranks_);
  const int64_t count = set.taken;
  double loss = 0;
  double targets = 0;
  for (int64_t done = 0; done < count; done += config.training.global_batch) {
    const Range batch{done, std::min(config.training.global_batch, count - done)};
    interruptions.guard([&] { loader.read(batch); });
    interruptions.agree();
    if (interruptions.stopping()) break;
    const LoadedBatch loaded = loader.take(batch);
    targets += static_cast<double>(loaded.targets);
    loss += sum_losses(model_.pipeline.evaluate_microbatches(loaded.microbatches, {.loss = StepOptions::Loss::Sum}))
                .item<double>();
  }
  return loss / targets;
}

ValidationLosses Trainer::validate(Interruptions& interruptions) {
  ValidationLosses losses;
  for (const Layer& layer : model_.pipeline.layers()) layer.module().eval();
  for (const ValidationSet& set : job_.corpus.validation) losses[set.name] = validation_loss(set, interruptions);
  for (const Layer& layer : model_.pipeline.layers()) layer.module().train();
  return interruptions.stopping() ? ValidationLosses() : losses;
}

void Trainer::read_next_batch() { loader_.read(next_batch()); }

Metrics Trainer::with_speed(Metrics metrics, Timeline::Clock::time_point start, double peak) const {
  const std::chrono::duration<double> time = Timeline::Clock::now() - start;
  metrics.peak_memory_mb = peak / (1 << 20);
  metrics.tokens_per_second = static_cast<double>(metrics.tokens) / time.count();
  if (peak_tokens_per_second_) metrics.mfu = metrics.tokens_per_second / *peak_tokens_per_second_;
  return metrics;
}

void Trainer::update(const Metrics& metrics, const RoutingLog& routing, Timeline::Clock::time_point start,
                     FailureSaver* saver) {
  // Without a gradient, momentum and weight decay would still move the weights.
  const bool moves_weights = metrics.has_targets() && metrics.skipped.empty();
  const double max_norm = job_.config.training.max_norm;
  if (moves_weights)
    optimizers_.prepare_step(metrics.step, max_norm > 0 ? clip_factor(metrics.grad_norm, max_norm) : 1);
  const auto apply = [&] {
    if (moves_weights) {
      optimizers_.finish_step();
      routing.update_biases(bias_update_rate(job_.config));
    }
    bad_steps_.record(metrics);
    steps_ = metrics.step;
    cursor_ += next_batch().length;
    if (saver != nullptr) last_step_ = with_speed(metrics, start, peak_bytes(mesh_.world().device()));
  };
  saver != nullptr ? saver->update(metrics.step, apply) : apply();
  optimizers_.zero_grad();
}

Metrics Trainer::step(const std::function<void()>& inspect, FailureSaver* saver) {
  using Seconds = std::chrono::duration<double>;
  const Timeline& timeline = Timeline::of_this_thread();
  const auto start = Timeline::Clock::now();
  const auto waited_before = timeline.waited();
  const Config& config = job_.config;
  const int64_t step = steps_ + 1;
  note_step(step);

  const Range batch = next_batch();
  const auto [microbatches, counted, tokens] = loader_.take(batch);
  const auto targets = static_cast<double>(std::max<int64_t>(counted, 1));
  const bool has_usual_shapes = batch.length == config.training.global_batch;
  RoutingLog routing;
  const StepResult result = model_.pipeline.step_microbatches(
      microbatches, {.loss = StepOptions::Loss::Sum, .loss_scale = 1 / targets, .static_graph = has_usual_shapes});
  routing.sum_over(token_ranks_);
  // A GPU is still busy with the step here.
  if (step < config.training.steps) loader_.prefetch(job_.batch_at(batch.start + batch.length));

  Metrics metrics{.step = step, .tokens = tokens, .trained_tokens = counted, .lr = learning_rate(config, step)};
  {
    const Timeline::Scope span(Timeline::Kind::Compute, "update");
    read_results(result, routing, metrics);
    metrics.loss /= targets;
    metrics.records_expert_loads = records_expert_loads(job_, step);
    if (inspect) inspect();
    metrics.skipped = bad_steps_.judge(metrics);
    if (!metrics.is_finite() && metrics.skipped.empty()) refuse_step(metrics);
    update(metrics, routing, start, saver);
  }

  RankLoad load{.peak_bytes = peak_bytes(mesh_.world().device()),
                .busy_seconds = Seconds(Timeline::Clock::now() - start - (timeline.waited() - waited_before)).count()};
  for (const Layer& layer : model_.pipeline.layers()) {
    for (const Batch& microbatch : microbatches)
      load.work += layer.cost() * static_cast<double>(microbatch.inputs[0].size(0));
  }
  // This also waits for the slowest rank, so the time is the whole job's.
  metrics.ranks = gather_loads(load, mesh_.world());
  const double peak = std::ranges::max(metrics.ranks, {}, &RankLoad::peak_bytes).peak_bytes;
  return with_speed(std::move(metrics), start, peak);
}

}  // namespace braid::train
