#include "data_parallel/sharded_layer.h"

#include "autograd/forward_context.h"
#include "data_parallel/fsdp_context.h"
#include "data_parallel/gates.h"
#include "torch_internals/autograd.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace braid::detail {
namespace {

// Over shared memory, the cores that would compute meanwhile are the ones that copy.
bool leaves_cores_free(const Group& group) { return group.size() > 1 && group.backend() != Backend::Shm; }

/// Collective. Overlap changes the order of the collectives, so all ranks must choose alike, although only some of
/// their groups may span hosts.
bool overlap_pays(const DataAxes& axes) {
  const at::Tensor pays = at::tensor(int32_t{leaves_cores_free(axes.shard) || leaves_cores_free(axes.replicate)});
  for (const Group& group : {axes.shard, axes.replicate}) group.all_reduce(pays, Reduce::Max).wait();
  return pays.item<int32_t>() > 0;
}

}  // namespace

ShardedLayer::ShardedLayer(const Layer& layer, Units units, std::vector<Ptr> nested, const DataAxes& axes,
                           const ShardOptions& options)
    : name_(layer.name()),
      prefix_(layer.prefix()),
      module_(&layer.module()),
      parameters_(layer.parameters()),
      units_(std::move(units)),
      nested_(std::move(nested)),
      context_(FsdpContext::of_this_thread()),
      reshard_after_forward_(options.reshard_after_forward),
      overlap_(options.overlap ? *options.overlap : overlap_pays(axes)) {}

void ShardedLayer::follow(const Ptr& previous) {
  previous_ = previous;
  previous->next_ = weak_from_this();
}

void ShardedLayer::hold() {
  if (std::exchange(holding_, true)) return;
  for (const auto& unit : units_) unit->acquire();
}

ShardedLayer::Ptr ShardedLayer::neighbour(Direction direction) const {
  if (direction == Direction::None) return nullptr;
  const Ptr layer = (direction == Direction::Forward ? next_ : previous_).lock();
  return layer && (direction == Direction::Forward || layer->has_backward_) ? layer : nullptr;
}

void ShardedLayer::gather(Direction prefetch) {
  hold();
  // A schedule that keeps its stages gathered does its own prefetching, with UNSHARD.
  if (overlap_ && (!scheduled() || reshards())) {
    for (Ptr layer = neighbour(prefetch); layer; layer = layer->neighbour(prefetch)) {
      layer->hold();
      if (!std::ranges::all_of(layer->units_, &Unit::is_light)) break;
    }
  }
  for (const auto& unit : units_) unit->wait();
}

void ShardedLayer::release() {
  if (!std::exchange(holding_, false)) return;
  for (const auto& unit : units_) unit->release();
}

bool ShardedLayer::trains() const {
  bool any = false;
  for (const auto& unit : units_) any |= unit->trains();  // Each unit notices here what has been frozen.
  return any;
}

Tensors ShardedLayer::forward(const Layer::Forward& inner, Tensors inputs) {
  context_->recover();
  const bool any_trains = trains();

  // Recomputed as part of a larger layer, whose node hands over the gradients: that layer's exit is this one's too.
  if (in_backward() && !forward_modes().graph_lasts) {
    begin_call_backward(Direction::None, /*takes_gradients=*/true);
    return call(inner, std::move(inputs));
  }

  gather(Direction::Forward);
  ++forwards_;
  bool recorded = false;
  const auto reshard = c10::make_scope_exit([&] {
    --forwards_;
    if (reshards() || !(recorded || scheduled())) release();
  });
  const Gates gates(shared_from_this(), inputs);
  Tensors outputs = call(inner, std::move(inputs));
  if (at::GradMode::is_enabled()) has_backward_ = recorded = gates.attach(outputs, any_trains);
  return outputs;
}

Tensors ShardedLayer::call(const Layer::Forward& inner, Tensors inputs) const {
  Tensors outputs = inner(std::move(inputs));
  for (at::Tensor& output : outputs) {
    const auto backs = [&output](const auto& unit) { return unit->backs(output); };
    if (output.defined() && std::ranges::any_of(units_, backs)) output = output.clone();
  }
  return outputs;
}

void ShardedLayer::open() {
  if (std::exchange(open_, true)) return;
  for (const auto& unit : units_) unit->begin_backward();
}

void ShardedLayer::close() {
  if (!std::exchange(open_, false)) return;
  for (const auto& unit : units_) unit->end_backward();
}

void ShardedLayer::enter_backward(Direction prefetch) { begin_call_backward(prefetch, !at::GradMode::is_enabled()); }

void ShardedLayer::begin_call_backward(Direction prefetch, bool takes_gradients) {
  if (whole_pass()) return;
  if (step_) {
    step_->entered = true;
  } else {
    context_->expect_end_of_backward();
  }
  gather(prefetch);
  if (takes_gradients) open();
}

void ShardedLayer::leave_backward(const Node* exit) {
  if (whole_pass()) return;
  for (auto layer = nested_.rbegin(); layer != nested_.rend(); ++layer) {
    if ((*layer)->open_) (*layer)->leave_backward(nullptr);
  }
  close();
  const auto needed_again = [exit](const auto& unit) { return has_earlier_call(*unit, exit); };
  const bool creates_graph = at::GradMode::is_enabled();
  if (reshards() || !(scheduled() || creates_graph || std::ranges::any_of(units_, needed_again))) release();
  reduce(exit);
}

void ShardedLayer::reduce(const Node* exit) {
  FsdpContext::Reductions reductions;
  for (const auto& unit : units_) {
    if (unit->in_backward() || has_earlier_call(*unit, exit)) continue;
    Accumulation how = unit->accumulation(scheduled());
    // With nothing to overlap or to free, the last reduction is left to REDUCE_GRAD, behind the stage's send.
    const bool early = overlap_ || how != Accumulation::Unsharded;
    if (scheduled() && unit->unfinished_users == 0 && early) how = Accumulation::Reduced;
    reductions.emplace_back(unit, how);
  }
  context_->reduce(std::move(reductions), overlap_);
}

void ShardedLayer::end_of_backward() {
  if (forwards_ > 0) return;  // The layer's own forward has taken a derivative.
  close();
  if (reshards() || !at::GradMode::is_enabled()) release();
  for (const auto& unit : units_) unit->follow_zero_grad();
  reduce();
}

void ShardedLayer::abandon() {
  finish();
  step_.reset();
  open_ = false;
  for (const auto& unit : units_) unit->abandon();
  release();
}

void ShardedLayer::finish() {
  if (!step_ || std::exchange(step_->finished, true)) return;
  for (const auto& unit : units_) --unit->unfinished_users;
}

void ShardedLayer::begin_step() {
  context_->recover();
  if (step_) abandon();
  step_ = Step();
  for (const auto& unit : units_) {
    ++unit->unfinished_users;
    unit->follow_zero_grad();
  }
  for (const Ptr& layer : nested_) layer->begin_step();
}

void ShardedLayer::unshard() {
  if (!reshards()) hold();
  for (const Ptr& layer : nested_) layer->unshard();
}

void ShardedLayer::reshard() {
  release();
  for (const Ptr& layer : nested_) layer->reshard();
}

// Which gates a half of a split backward passes depends on the graph, so the layer stays open for the whole of it.
void ShardedLayer::begin_backward(Pass pass, bool last) {
  if (!step_) return;
  step_->pass = pass;
  step_->entered = false;
  if (last) finish();
  if (whole_pass()) {
    gather(Direction::None);
    open();
  }
  for (const Ptr& layer : nested_) layer->begin_backward(pass, last);
}

void ShardedLayer::end_backward(Pass pass, bool last) {
  if (!step_) return;
  if (pass == Pass::Full && !step_->entered && has_backward_) stand_in_for_backward();
  for (auto layer = nested_.rbegin(); layer != nested_.rend(); ++layer) (*layer)->end_backward(pass, last);
  close();
  if (reshards()) release();
  if (pass != Pass::Inputs) reduce();
  step_->pass = Pass::Full;  // A forward or a loss function may take a derivative too.
}

// This rank's stage was sent no gradient, but those of the other ranks may have been.
void ShardedLayer::stand_in_for_backward() {
  begin_call_backward(Direction::Backward, /*takes_gradients=*/true);
  for (auto layer = nested_.rbegin(); layer != nested_.rend(); ++layer) {
    if ((*layer)->has_backward_) (*layer)->stand_in_for_backward();
  }
  const at::NoGradGuard as_in_backward;
  leave_backward(nullptr);
}

void ShardedLayer::reduce_gradients() {
  finish();
  for (const Ptr& layer : nested_) layer->reduce_gradients();
  FsdpContext::Reductions reductions;
  for (const auto& unit : units_) {
    if (unit->unfinished_users == 0) reductions.emplace_back(unit, Accumulation::Reduced);
  }
  context_->reduce(std::move(reductions), overlap_);
}

void ShardedLayer::end_step() {
  finish();
  step_.reset();
  release();
  for (const Ptr& layer : nested_) layer->end_step();
  context_->wait_for_reductions();
}

}  // namespace braid::detail
