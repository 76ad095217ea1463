#include "data_parallel/replica.h"

#include <braid/error.h>

#include "data_parallel/global_batch_norm.h"
#include "data_parallel/sparse_gradients.h"
#include "data_parallel/sync_batch_norm.h"
#include "data_parallel/token_axes.h"
#include "nn/parameter_state.h"
#include "nn/partial_sums.h"
#include "nn/replicas.h"
#include "nn/script_values.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

namespace braid::detail {
namespace {

Outputs run_in_dtype(std::optional<at::ScalarType> dtype, at::DeviceType device, c10::function_ref<Outputs()> forward) {
  if (!dtype) return forward();
  namespace autocast = at::autocast;
  const auto restore = c10::make_scope_exit(
      [device, enabled = autocast::is_autocast_enabled(device), before = autocast::get_autocast_dtype(device)] {
        autocast::set_autocast_enabled(device, enabled);
        autocast::set_autocast_dtype(device, before);
        autocast::clear_cache();
      });
  autocast::set_autocast_enabled(device, true);
  autocast::set_autocast_dtype(device, *dtype);
  Outputs outputs = forward();
  for (at::Tensor* output : outputs) {
    if (output->defined() && output->scalar_type() == *dtype) *output = output->to(at::kFloat);
  }
  return outputs;
}

DataParallelOptions validated(DataParallelOptions options) {
  if (options.bucket_bytes < 1) throw UsageError("bucket_bytes is {}, but must be positive", options.bucket_bytes);
  if (options.compute_dtype && options.compute_dtype != at::kBFloat16) {
    throw UsageError("compute_dtype is {}, but must be BFloat16; leave it out to compute in the model's own dtype",
                     c10::toString(*options.compute_dtype));
  }
  if (options.reduce != Reduce::Mean && (options.reduce != Reduce::Sum || options.gradient_hook)) {
    throw UsageError("DataParallelOptions::reduce is {}, but must be Mean, or Sum without a gradient_hook",
                     to_string(options.reduce));
  }
  return options;
}

}  // namespace

Replica::Replica(const Group& group, DataParallelOptions options)
    : options_(validated(std::move(options))),
      // The model may itself use `group` in backward, between buckets that each rank sends at its own time.
      group_(group.split(0, group.name())) {
  buckets_for(Group());
}

Replica::~Replica() {
  if (std::uncaught_exceptions() > 0) return;
  try {
    wait_for_buffer_hooks();
  } catch (const std::exception& error) {
    TORCH_WARN("a buffer hook's future failed after the last backward: ", error.what());
  }
}

void Replica::add(const Modules& modules, Parameters parameters, NamedTensors buffers) {
  std::erase_if(parameters, [this](const Parameter& one) { return !known_.insert(id_of(one.tensor())).second; });
  std::erase_if(buffers, [this](const auto& one) { return !known_.insert(id_of(one.second)).second; });
  const Tensors tables = sparse_tables(modules);
  const std::vector<ReductionSet> sets = reduction_sets(parameters, group_);
  for (const Parameter& parameter : parameters) {
    // A master weight's gradient is dense.
    const bool sparse =
        std::ranges::any_of(tables, [&](const auto& table) { return table.is_same(parameter.local()); });
    add_parameter(parameter, sparse, buckets_for(state_of(parameter).cut_over));
  }
  for (const auto& [cut_over, members] : sets)
    replicate(members, cut_over.size() == 1 ? buffers : NamedTensors(), buckets_for(cut_over).group());
  for (const auto& module : modules) link_batch_norms(*module, weak_from_this());
  modules_.insert(modules_.end(), modules.begin(), modules.end());
  buffers_.merge(buffers);
}

Buckets& Replica::buckets_for(const Group& cut_over) {
  const auto known = std::ranges::find(bucket_sets_, cut_over, &BucketSet::cut_over);
  if (known != bucket_sets_.end()) return known->buckets;
  return bucket_sets_.emplace_back(BucketSet{cut_over, Buckets(holders_in(group_, cut_over), options_)}).buckets;
}

void Replica::add_parameter(const Parameter& parameter, bool sparse, Buckets& buckets) {
  if (state_of(parameter).precision.exact_terms > 0 && options_.reduce != Reduce::Sum) {
    throw UsageError(
        "a mean is not exact; with exact_terms, set DataParallelOptions::reduce to Reduce::Sum and scale the loss");
  }
  const size_t index = buckets.add(parameter, sparse);
  const auto on_gradient = [this, &buckets, index, name = parameter.name()] {
    on_backward();
    expect_batch_norm_weight(weight_.value_or(1), name);
    buckets.arrive(index, !in_schedule_ || last_pass_);
  };
  replicated_.emplace_back(parameter, buckets.group(), on_gradient,
                           [&buckets, index] { return buckets.zeroed_room(index); });
  parameters_.push_back(parameter);
}

// Along a token axis, one rank's loss leaves gradients on the other ranks too.
void Replica::refuse_token_axes(std::string_view call, std::string_view fix) const {
  if (parameters_.empty() || state_of(parameters_.front()).token_axes.empty()) return;
  throw UsageError("{} needs ranks whose backward passes are independent, but those of '{}' exchange gradients; {}",
                   call, state_of(parameters_.front()).token_axes.front().name(), fix);
}

void Replica::start_buckets() {
  // An expert's gradient is already a sum over the tokens of the ranks that it is cut over.
  for (auto& [cut_over, buckets] : bucket_sets_)
    buckets.start(share_.scale / (options_.reduce == Reduce::Mean ? cut_over.size() : 1));
}

void Replica::abandon_buckets() {
  for (BucketSet& set : bucket_sets_) set.buckets.abandon();
}

void Replica::set_weight(double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw UsageError("set_weight was given {}, but needs a count of samples or tokens, 0 or more", weight);
  }
  refuse_token_axes("set_weight", "multiply each rank's loss by its weight instead");
  recover();
  if (weight_used_ && unreduced_ && weight != weight_.value_or(1)) {
    throw UsageError(
        "set_weight came after a backward through a synchronised batch norm, which needed that weight; call "
        "set_weight before the first backward of the step");
  }
  weight_ = weight;
}

double Replica::use_weight() {
  weight_used_ |= in_backward_ || in_schedule_ || !backward_has_targets();
  return weight_.value_or(1);
}

void Replica::add_buffer_hook(BufferHook hook, HookPosition position) {
  if (!hook) throw UsageError("add_buffer_hook was given an empty function");
  buffer_hooks_.emplace_back(std::move(hook), position);
}

void Replica::run(c10::function_ref<Outputs()> forward) {
  recover();
  forwarded_ = true;
  in_schedule_ = false;

  const bool trains = at::GradMode::is_enabled() && std::ranges::any_of(modules_, &torch::nn::Module::is_training);
  const Event event = trains ? Event::Forward : Event::Evaluate;
  if (!buffer_hooks_.empty()) announce(event);
  between_buffer_hooks(event, [&] {
    for (const at::Tensor* output : compute(forward)) watch_output(*output);
  });
}

Outputs Replica::compute(c10::function_ref<Outputs()> forward) const {
  return run_in_dtype(options_.compute_dtype,
                      parameters_.empty() ? at::kCPU : parameters_.front().tensor().device().type(), forward);
}

void Replica::join(const std::function<void()>& loop, const std::function<void()>& update) {
  if (update_ != nullptr) throw UsageError("join was called inside the loop of a join; put one after the other");
  refuse_token_axes("join", "give every rank the same number of steps");
  const auto leave = c10::make_scope_exit([this] { update_ = nullptr; });
  update_ = &update;
  loop();
  recover();
  announce(Event::Finish);
}

void Replica::begin_step() {
  if (update_ != nullptr) throw UsageError("join cannot run a Pipeline; give every replica the same number of steps");
  abandon_buckets();
  after_hooks_due_ = true;
  if (!std::exchange(in_schedule_, true)) run_buffer_hooks(HookPosition::BeforeForward);
}

void Replica::begin_pass(bool last) {
  last_pass_ = last;
  if (!last) return;
  end_forwards();
  if (!buckets_started()) begin_backward();
}

void Replica::end_step() {
  if (!std::exchange(in_schedule_, false)) return;
  end_forwards();
  end_backward();
}

// A backward may reach no parameter on this rank, and must still take part in the reduction.
void Replica::watch_output(const at::Tensor& output) {
  struct Hook : detail::NodePreHook {
    Tensors operator()(const Tensors& gradients) override {
      // A run for chosen inputs only, as `autograd::grad` makes, counts only if it adds to a parameter.
      const auto owner = replica.lock();
      if (owner && !backward_has_targets()) owner->on_backward();
      return gradients;
    }
    std::weak_ptr<Replica> replica;
  };
  if (!output.defined() || !output.grad_fn()) return;
  auto hook = std::make_unique<Hook>();
  hook->replica = weak_from_this();
  output.grad_fn()->add_pre_hook(std::move(hook));
}

void Replica::on_backward() {
  if (in_schedule_) return;
  recover();
  backward_end_.request();
  if (std::exchange(in_backward_, true)) return;
  if (!forwarded_ && (options_.compute_dtype || !buffer_hooks_.empty())) {
    throw UsageError("{} needs forward to go through the DataParallel; call ddp(input) instead of model(input)",
                     options_.compute_dtype ? "compute_dtype" : "a buffer hook");
  }
  begin_backward();
}

void Replica::on_backward_end(bool intact) {
  in_backward_ = false;
  if (intact) return end_backward();
  abandon_buckets();
  throw Error("an earlier backward threw, and its gradients are mixed with this one's; zero them and run it again");
}

// Cleans up after a backward that threw.
void Replica::recover() {
  if (!backward_end_.abandoned()) return;
  in_backward_ = false;
  weight_used_ = false;
  abandon_buckets();
}

void Replica::begin_backward() {
  unreduced_ = true;
  if (!synchronizing_) return;
  share_ = {};
  announce(Event::Reduce);
  start_buckets();
}

void Replica::end_backward() {
  if (buckets_started()) return finish_reduction();
  if (!buffer_hooks_.empty()) announce(Event::WaitForHooks);
  wait_for_buffer_hooks();
}

void Replica::finish_reduction() {
  weight_.reset();
  weight_used_ = false;
  unreduced_ = false;
  for (BucketSet& set : bucket_sets_) set.buckets.finish();
  for (const auto& module : modules_) adopt_assigned_buffers(*module);
  if (options_.broadcast_buffers && buffer_hooks_.empty()) broadcast_buffers(buffers_, group_, share_.root);
  wait_for_buffer_hooks();
}

void Replica::between_buffer_hooks(Event event, c10::function_ref<void()> forward) {
  const size_t earlier = pending_.size();
  run_buffer_hooks(HookPosition::BeforeForward);
  forward();
  run_buffer_hooks(HookPosition::AfterForward);
  if (event == Event::Evaluate) wait_for_buffer_hooks(earlier);
}

void Replica::end_forwards() {
  if (std::exchange(after_hooks_due_, false)) run_buffer_hooks(HookPosition::AfterForward);
}

void Replica::run_buffer_hooks(HookPosition now) {
  const at::NoGradGuard no_grad;
  for (const auto& [hook, position] : buffer_hooks_) {
    if (position != now) continue;
    // Through these aliases a hook can write to a buffer that the graph has saved, as batch norm's has.
    NamedTensors aliases;
    for (const auto& [name, buffer] : buffers_) aliases.emplace(name, buffer.variable_data());
    for (Future& future : hook(aliases)) pending_.push_back(std::move(future));
  }
}

// Waits for the buffer hooks' futures, but for the first `kept`.
void Replica::wait_for_buffer_hooks(size_t kept) {
  const at::NoGradGuard no_grad;
  const auto first = pending_.begin() + std::min(kept, pending_.size());
  const Future all = Future::all({first, pending_.end()});
  pending_.erase(first, pending_.end());
  all.wait();
}

// Inside a join, ranks cannot assume that the others do what they do. So each announces its next event, and stands in
// at those of the others until its own comes first. The same exchange carries the weights of a mean.
void Replica::announce(Event mine) {
  if (update_ == nullptr && !(mine == Event::Reduce && weight_)) return;
  for (Event first = vote(mine); first != mine; first = vote(mine)) stand_in(first);
}

Replica::Event Replica::vote(Event mine) {
  const double weight = mine == Event::Finish && !has_unreduced_gradients() ? 0 : weight_.value_or(1);
  const at::Tensor votes = at::empty({group_.size(), 2}, at::kDouble);
  group_.all_gather(votes, at::tensor({static_cast<double>(mine), weight})).wait();

  const auto [first, root] = votes.select(1, 0).min(0);
  const double divisor = options_.reduce == Reduce::Sum ? 1 : votes.select(1, 1).mean().item<double>();
  share_ = {.scale = weight == 0 ? 0 : weight / divisor, .root = root.item<int>()};
  return static_cast<Event>(first.item<int>());
}

void Replica::stand_in(Event event) {
  if (event == Event::WaitForHooks) return wait_for_buffer_hooks();
  if (event != Event::Reduce) return between_buffer_hooks(event, [] {});

  if (!*update_) {
    throw UsageError(
        "rank {} of '{}' has finished its loop while others train on, so it would fall behind; give "
        "join a second function that steps the optimiser",
        group_.rank(), group_.name());
  }
  if (!has_unreduced_gradients()) {
    for (const Parameter& parameter : parameters_) parameter.local().mutable_grad().reset();
  }
  // No backward runs on this rank, so none ends by summing the partial gradients of tensor parallelism.
  begin_partial_sums(parameters_);
  start_buckets();
  finish_reduction();
  finish_partial_sums(parameters_);
  (*update_)();
}

bool Replica::has_unreduced_gradients() const {
  const auto has_gradient = [](const Parameter& parameter) { return parameter.local().grad().defined(); };
  return unreduced_ && std::ranges::any_of(parameters_, has_gradient);
}

}  // namespace braid::detail
