#include <braid/data_parallel/data_parallel.h>
#include <braid/error.h>

#include "autograd/backward_end.h"
#include "data_parallel/buckets.h"
#include "data_parallel/gradient_watch.h"
#include "nn/replicas.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <exception>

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
  return options;
}

}  // namespace

/// One rank's part in data parallelism. A step is a forward, which runs the buffer hooks, and a backward, which reduces
/// the buckets and settles the hooks' futures. Autograd reports these events, or a schedule does.
class Replica : public std::enable_shared_from_this<Replica> {
 public:
  using Modules = std::vector<std::shared_ptr<const torch::nn::Module>>;

  Replica(Modules modules, Parameters parameters, NamedTensors buffers, const Group& group, DataParallelOptions options)
      : options_(validated(std::move(options))),
        modules_(std::move(modules)),
        parameters_(std::move(parameters)),
        buffers_(std::move(buffers)),
        // The model may itself use `group` in backward, between buckets that each rank sends at its own time.
        group_(group.split(0, group.name())),
        buckets_(parameters_, group_, options_.bucket_bytes, options_.gradient_hook) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const at::Tensor& tensor = parameters_[i].tensor();
      if (!tensor.is_floating_point() && !tensor.is_complex()) continue;
      watches_.emplace_back(parameters_[i], [this, i] {
        on_backward();
        buckets_.arrive(i, !in_schedule_ || last_pass_);
      });
    }
    replicate(parameters_, buffers_, group_);
    for (const Parameter& parameter : parameters_) {
      const auto& axes = parameter.placements();
      if (std::ranges::find(axes, group, &Placement::group) == axes.end()) parameter.place({.group = group});
    }
  }

  ~Replica() {
    if (std::uncaught_exceptions() > 0) return;
    try {
      settle();
    } catch (const std::exception& error) {
      TORCH_WARN("a buffer hook's future failed after the last backward: ", error.what());
    }
  }

  const Parameters& parameters() const { return parameters_; }

  void set_synchronizing(bool synchronizing) { synchronizing_ = synchronizing; }
  bool synchronizing() const { return synchronizing_; }

  void set_weight(double weight) {
    if (!std::isfinite(weight) || weight < 0) {
      throw UsageError("set_weight was given {}, but needs a count of samples or tokens, 0 or more", weight);
    }
    weight_ = weight;
  }

  void add_buffer_hook(BufferHook hook, HookPosition position) {
    if (!hook) throw UsageError("add_buffer_hook was given an empty function");
    buffer_hooks_.emplace_back(std::move(hook), position);
  }

  void run(c10::function_ref<Outputs()> forward) {
    recover();
    for (const GradientWatch& watch : watches_) watch.check();
    forwarded_ = true;
    in_schedule_ = false;

    const bool trains = at::GradMode::is_enabled() && std::ranges::any_of(modules_, &torch::nn::Module::is_training);
    const Event event = trains ? Event::Forward : Event::Evaluate;
    if (!buffer_hooks_.empty()) announce(event);
    between_buffer_hooks(event, [&] {
      for (const at::Tensor* output : compute(forward)) watch_output(*output);
    });
  }

  /// Runs `forward` in the dtype of the options.
  Outputs compute(c10::function_ref<Outputs()> forward) const {
    return run_in_dtype(options_.compute_dtype,
                        parameters_.empty() ? at::kCPU : parameters_.front().tensor().device().type(), forward);
  }

  void join(const std::function<void()>& loop, const std::function<void()>& update) {
    if (update_ != nullptr) throw UsageError("join was called inside the loop of a join; put one after the other");
    const auto leave = c10::make_scope_exit([this] { update_ = nullptr; });
    update_ = &update;
    loop();
    recover();
    announce(Event::Finish);
  }

  // The events of a schedule, each of which may come once for every stage.

  void begin_step() {
    if (update_ != nullptr) throw UsageError("join cannot run a Pipeline; give every replica the same number of steps");
    buckets_.abandon();
    after_hooks_due_ = true;
    if (!std::exchange(in_schedule_, true)) run_buffer_hooks(HookPosition::BeforeForward);
  }

  void begin_pass(bool last) {
    last_pass_ = last;
    if (!last) return;
    end_forwards();
    if (!buckets_.started()) begin_backward();
  }

  void end_step() {
    if (!std::exchange(in_schedule_, false)) return;
    end_forwards();
    end_backward();
  }

 private:
  /// What a rank is about to do that needs the others. Where they differ, the earliest in this list goes first.
  enum class Event : uint8_t { Settle, Evaluate, Forward, Reduce, Finish };

  // A backward may reach no parameter on this rank, and must still take part in the reduction.
  void watch_output(const at::Tensor& output) {
    struct Hook : torch::autograd::FunctionPreHook {
      Tensors operator()(const Tensors& gradients) override {
        // A run for chosen inputs only, as `autograd::grad` makes, counts only if it adds to a parameter.
        const auto owner = replica.lock();
        if (owner && torch::autograd::get_current_graph_task_exec_info()->empty()) owner->on_backward();
        return gradients;
      }
      std::weak_ptr<Replica> replica;
    };
    if (!output.defined() || !output.grad_fn()) return;
    auto hook = std::make_unique<Hook>();
    hook->replica = weak_from_this();
    output.grad_fn()->add_pre_hook(std::move(hook));
  }

  void on_backward() {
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

  void on_backward_end(bool intact) {
    in_backward_ = false;
    if (intact) return end_backward();
    buckets_.abandon();
    throw Error("an earlier backward threw, and its gradients are mixed with this one's; zero them and run it again");
  }

  /// Cleans up after a backward that threw.
  void recover() {
    if (!backward_end_.abandoned()) return;
    in_backward_ = false;
    buckets_.abandon();
  }

  void begin_backward() {
    unreduced_ = true;
    if (!synchronizing_) return;
    share_ = {};
    announce(Event::Reduce);
    buckets_.start(share_.scale);
  }

  void end_backward() {
    if (buckets_.started()) return finish_reduction();
    if (!buffer_hooks_.empty()) announce(Event::Settle);
    settle();
  }

  void finish_reduction() {
    weight_.reset();
    unreduced_ = false;
    buckets_.finish();
    if (options_.broadcast_buffers && buffer_hooks_.empty()) broadcast_buffers(buffers_, group_, share_.root);
    settle();
  }

  void between_buffer_hooks(Event event, c10::function_ref<void()> forward) {
    const size_t earlier = pending_.size();
    run_buffer_hooks(HookPosition::BeforeForward);
    forward();
    run_buffer_hooks(HookPosition::AfterForward);
    if (event == Event::Evaluate) settle(earlier);
  }

  void end_forwards() {
    if (std::exchange(after_hooks_due_, false)) run_buffer_hooks(HookPosition::AfterForward);
  }

  void run_buffer_hooks(HookPosition now) {
    const at::NoGradGuard no_grad;
    for (const auto& [hook, position] : buffer_hooks_) {
      if (position != now) continue;
      // Through these aliases a hook can write to a buffer that the graph has saved, as batch norm's has.
      NamedTensors aliases;
      for (const auto& [name, buffer] : buffers_) aliases.emplace(name, buffer.variable_data());
      for (Future& future : hook(aliases)) pending_.push_back(std::move(future));
    }
  }

  /// Waits for the buffer hooks' futures, but for the first `kept`.
  void settle(size_t kept = 0) {
    const at::NoGradGuard no_grad;
    const auto first = pending_.begin() + std::min(kept, pending_.size());
    const Future all = Future::all({first, pending_.end()});
    pending_.erase(first, pending_.end());
    all.wait();
  }

  // Inside a join, ranks cannot assume that the others do what they do. So each announces its next event, and stands in
  // at those of the others until its own comes first. The same exchange carries the weights of a mean.
  void announce(Event mine) {
    if (update_ == nullptr && !(mine == Event::Reduce && weight_)) return;
    for (Event first = vote(mine); first != mine; first = vote(mine)) stand_in(first);
  }

  Event vote(Event mine) {
    const double weight = mine == Event::Finish && !has_unreduced_gradients() ? 0 : weight_.value_or(1);
    const at::Tensor votes = at::empty({group_.size(), 2}, at::kDouble);
    group_.all_gather(votes, at::tensor({static_cast<double>(mine), weight})).wait();

    const auto [first, root] = votes.select(1, 0).min(0);
    const auto mean_weight = votes.select(1, 1).mean().item<double>();
    share_ = {.scale = weight == 0 ? 0 : weight / mean_weight, .root = root.item<int>()};
    return static_cast<Event>(first.item<int>());
  }

  void stand_in(Event event) {
    if (event == Event::Settle) return settle();
    if (event != Event::Reduce) return between_buffer_hooks(event, [] {});

    if (!*update_) {
      throw UsageError(
          "rank {} of '{}' has finished its loop while others train on, so it would fall behind; give "
          "join a second function that steps the optimiser",
          group_.rank(), group_.name());
    }
    if (!has_unreduced_gradients()) {
      for (const Parameter& parameter : parameters_) parameter.tensor().mutable_grad().reset();
    }
    buckets_.start(share_.scale);
    finish_reduction();
    (*update_)();
  }

  bool has_unreduced_gradients() const {
    const auto has_gradient = [](const Parameter& parameter) { return parameter.tensor().grad().defined(); };
    return unreduced_ && std::ranges::any_of(parameters_, has_gradient);
  }

  const DataParallelOptions options_;
  const Modules modules_;
  const Parameters parameters_;
  const NamedTensors buffers_;
  const Group group_;
  Buckets buckets_;
  std::deque<GradientWatch> watches_;
  BackwardEnd backward_end_{[this](bool intact) { on_backward_end(intact); }};

  std::vector<std::pair<BufferHook, HookPosition>> buffer_hooks_;
  std::vector<Future> pending_;

  bool synchronizing_ = true;
  bool forwarded_ = false;  // Whether any forward went through the wrapper.
  bool in_backward_ = false;
  bool unreduced_ = false;  // Whether a backward has run since the last reduction.
  std::optional<double> weight_;
  struct Share {
    double scale = 1;  // Of this rank's gradients, so that their plain mean is the weighted one.
    int root = 0;      // The first rank that ran backward, whose buffers the others take.
  } share_;
  const std::function<void()>* update_ = nullptr;  // Set inside a join.

  bool in_schedule_ = false;
  bool last_pass_ = false;
  bool after_hooks_due_ = false;
};

namespace {

/// Passes a schedule's events on to a replica, while there is one.
class ReplicaListener : public StepHooks {
 public:
  explicit ReplicaListener(std::weak_ptr<Replica> replica) : replica_(std::move(replica)) {}

  void begin_step() override { tell(&Replica::begin_step); }
  void begin_backward(Pass /*pass*/, bool last) override { tell(&Replica::begin_pass, last); }
  void end_step() override { tell(&Replica::end_step); }

 private:
  template <typename... Args>
  void tell(void (Replica::*event)(Args...), Args... args) {
    if (const auto replica = replica_.lock()) std::invoke(event, *replica, args...);
  }

  std::weak_ptr<Replica> replica_;
};

}  // namespace
}  // namespace braid::detail

namespace braid {

DataParallelBase::DataParallelBase(std::shared_ptr<torch::nn::Module> module, const Group& group,
                                   DataParallelOptions options) {
  if (!module) throw UsageError("DataParallel was given a null module; construct the model first");
  replica_ = std::make_shared<detail::Replica>(detail::Replica::Modules{module}, braid::parameters(*module),
                                               detail::named_buffers(*module), group, std::move(options));
}

DataParallelBase::DataParallelBase(const Layers& layers, const Group& group, DataParallelOptions options) {
  detail::Replica::Modules modules;
  for (const Layer& layer : layers) modules.emplace_back(std::make_shared<Layer>(layer), &layer.module());
  const bool casts = options.compute_dtype.has_value();
  replica_ = std::make_shared<detail::Replica>(std::move(modules), braid::parameters(layers),
                                               detail::named_buffers(layers), group, std::move(options));

  const auto listener = std::make_shared<detail::ReplicaListener>(replica_);
  for (const Layer& layer : layers) {
    layer.listen(listener);
    if (!casts) continue;
    layer.wrap([weak = std::weak_ptr(replica_)](Layer::Forward inner) {
      return [weak, inner = std::move(inner)](Tensors tensors) {
        const auto replica = weak.lock();
        if (!replica) return inner(std::move(tensors));
        replica->compute([&] { return detail::outputs_in(tensors = inner(std::move(tensors))); });
        return tensors;
      };
    });
  }
}

DataParallelBase::NoSync::NoSync(std::shared_ptr<detail::Replica> replica, bool enabled)
    : replica_(std::move(replica)), synchronized_before_(replica_->synchronizing()) {
  if (enabled) replica_->set_synchronizing(false);
}

DataParallelBase::NoSync::~NoSync() { replica_->set_synchronizing(synchronized_before_); }

void DataParallelBase::set_weight(double weight) { replica_->set_weight(weight); }

void DataParallelBase::add_buffer_hook(BufferHook hook, HookPosition position) {
  replica_->add_buffer_hook(std::move(hook), position);
}

void DataParallelBase::join(const std::function<void()>& loop, const std::function<void()>& update) {
  replica_->join(loop, update);
}

const Parameters& DataParallelBase::parameters() const { return replica_->parameters(); }

void DataParallelBase::run(c10::function_ref<detail::Outputs()> forward) { replica_->run(forward); }

}  // namespace braid
