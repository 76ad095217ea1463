#include "data_parallel/unit.h"

#include "gpu/copy.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {

Unit::Unit(const std::string& name, const Parameters& parameters, const DataAxes& axes, const ShardOptions& options)
    : axes_(axes.replicate.tagged(name), axes.shard.tagged(name)), reduce_(options.reduce) {
  parameters_.reserve(parameters.size());
  for (const Parameter& parameter : parameters) parameters_.emplace_back(parameter, axes);
  if (options.accumulation) set_accumulation(*options.accumulation);
}

ShardedParameter* Unit::find(const at::Tensor& tensor) {
  const auto found =
      std::ranges::find_if(parameters_, [&](const auto& own) { return own.parameter().tensor().is_same(tensor); });
  return found == parameters_.end() ? nullptr : &*found;
}

bool Unit::trains() const {
  for (const ShardedParameter& parameter : parameters_) follow_freezing(parameter.parameter());
  return std::ranges::any_of(parameters_, &ShardedParameter::trains);
}

bool Unit::is_light() const {
  return std::ranges::all_of(parameters_, [](const auto& one) { return one.parameter().shape().size() < 2; });
}

bool Unit::backs(const at::Tensor& tensor) const {
  return tensor.has_storage() &&
         std::ranges::any_of(parameters_, [&](const auto& parameter) { return tensor.is_alias_of(parameter.whole()); });
}

void Unit::set_accumulation(Accumulation accumulation) {
  requires_gradient_sync = accumulation != Accumulation::Unsharded;
  requires_all_reduce = accumulation != Accumulation::Sharded;
}

Accumulation Unit::accumulation(bool scheduled) const {
  // Experts that one rank holds alone have nothing to reduce, and their gradients add up fastest where they are.
  const bool is_alone = axes_.shard.size() == 1 && axes_.replicate.size() == 1;
  if (!requires_gradient_sync.value_or(!scheduled) || (scheduled && is_alone)) return Accumulation::Unsharded;
  return requires_all_reduce ? Accumulation::Reduced : Accumulation::Sharded;
}

void Unit::acquire() {
  if (values_ == Values::Sharded) start_gather();
  ++users_;
}

void Unit::wait() {
  gather_.wait();
  if (gathered_version_ != version()) {
    start_gather();
    gather_.wait();
  }
  for (ShardedParameter& parameter : parameters_) parameter.finish_gather();
  values_ = Values::Gathered;
}

void Unit::release() {
  if (--users_ > 0) return;
  if (values_ == Values::Gathering) gather_.wait();
  for (ShardedParameter& parameter : parameters_) parameter.free();
  values_ = Values::Sharded;
}

void Unit::start_gather() {
  Tensors wholes;
  Tensors shards;
  for (ShardedParameter& parameter : parameters_) parameter.allocate(wholes, shards);
  if (axes_.shard.size() > 1) {
    gather_ = axes_.shard.all_gather(wholes, shards);
  } else {
    gpu::copy_all(wholes, shards);
  }
  gathered_version_ = version();
  values_ = Values::Gathering;
}

uint64_t Unit::version() const {
  uint64_t sum = 0;
  for (const ShardedParameter& parameter : parameters_) sum += parameter.parameter().local()._version();
  return sum;
}

void Unit::begin_backward() {
  follow_zero_grad();
  if (backward_users_++ > 0) return;
  for (ShardedParameter& parameter : parameters_) parameter.begin_backward();
  scatter_due_ = trains();
}

void Unit::end_backward() {
  if (--backward_users_ > 0) return;
  for (ShardedParameter& parameter : parameters_) parameter.end_backward();
}

void Unit::follow_zero_grad() {
  if (in_backward()) return;
  for (ShardedParameter& parameter : parameters_) parameter.follow_zero_grad();
}

// `Sharded` lies between the two collectives, so it differs from both other modes only if there are two.
Accumulation Unit::on_these_axes(Accumulation how) const {
  if (how != Accumulation::Sharded) return how;
  if (axes_.replicate.size() == 1) return Accumulation::Reduced;
  return axes_.shard.size() == 1 ? Accumulation::Unsharded : how;
}

bool Unit::has_reduction_due(Accumulation how) const {
  how = on_these_axes(how);
  if (how == Accumulation::Unsharded) return false;
  return scatter_due_ || (how == Accumulation::Reduced && target_ == Accumulation::Sharded);
}

void Unit::reduce(Accumulation how) {
  while (reduction_ != Reduction::Idle) advance();
  target_ = on_these_axes(how);
  if (std::exchange(scatter_due_, false)) {
    start_exchange(Reduction::Scattering);
    if (axes_.shard.size() == 1) advance();
  } else {
    start_exchange(Reduction::AllReducing);
  }
}

bool Unit::advance() {
  if (reduction_ == Reduction::Idle) return false;
  const Reduction finished = std::exchange(reduction_, Reduction::Idle);
  finish_exchange();
  if (target_ == Accumulation::Sharded) return false;
  if (finished == Reduction::Scattering && axes_.replicate.size() > 1) {
    start_exchange(Reduction::AllReducing);
    return true;
  }
  for (ShardedParameter& parameter : parameters_) parameter.deliver(reduce_);
  return false;
}

// A rank that lacks a gradient sends zeros, so that the collectives are the same whichever branches the ranks took.
void Unit::start_exchange(Reduction kind) {
  const bool scatter = kind == Reduction::Scattering;
  Tensors terms;
  std::vector<float> present;
  for (ShardedParameter& parameter : parameters_) {
    if (!parameter.trains()) continue;
    exchange_.members.push_back(&parameter);
    present.push_back((scatter ? parameter.has_unsharded() : parameter.has_sharded()) ? 1 : 0);
    terms.push_back(scatter ? parameter.take_unsharded() : parameter.take_sharded());
  }
  exchange_.has_all = std::ranges::count(present, 0) == 0;
  present.push_back(exchange_.members.empty() ? 0 : exchange_.members.front()->step_size());
  const int summed = reduce_ == Reduce::Sum ? (scatter ? axes_.shard : axes_.replicate).size() : 1;
  exchange_.step_size = present.back() * static_cast<float>(summed);
  const int64_t ranks = scatter ? axes_.shard.size() : 1;
  // On the CPU, where it can be read without waiting for a GPU.
  terms.push_back(at::tensor(present).repeat({ranks}));

  for (const at::Tensor& term : terms) {
    exchange_.results.push_back(ranks == 1 ? term : term.new_empty({term.numel() / ranks}));
  }
  if (!scatter) {
    // A single shard's gradient is whole, and so lacks the mark by which a step size is seen.
    if (axes_.shard.size() == 1) exchange_.fingerprints = fingerprint();
    if (exchange_.fingerprints.defined()) terms.push_back(exchange_.fingerprints);
    exchange_.done = axes_.replicate.all_reduce(terms, reduce_);
  } else if (ranks > 1) {
    exchange_.done = axes_.shard.reduce_scatter(runs_of(exchange_.results), runs_of(terms), reduce_);
  }
  reduction_ = kind;
}

Tensors Unit::runs_of(const Tensors& flats) const {
  Tensors runs;
  for (size_t i = 0; i < exchange_.members.size(); ++i) exchange_.members[i]->append_runs(flats[i], runs);
  runs.push_back(flats.back());
  return runs;
}

at::Tensor Unit::fingerprint() {
  Parameters replicated;
  for (const ShardedParameter& parameter : parameters_) replicated.push_back(parameter.parameter());
  const at::Tensor bits = drift_.sample(replicated, axes_.replicate);
  return bits.defined() ? bits.to(at::kFloat) : bits;
}

void Unit::finish_exchange() {
  Exchange exchange = std::exchange(exchange_, {});
  // A rank that has every gradient need not wait to hear which the others have.
  (exchange.has_all ? exchange.done.device_part() : exchange.done).wait();
  const at::Tensor counts = exchange.results.back();
  for (size_t i = 0; i < exchange.members.size(); ++i) {
    if (exchange.has_all || counts.const_data_ptr<float>()[i] > 0)
      exchange.members[i]->add_sharded(exchange.results[i]);
  }
  if (exchange.fingerprints.defined()) drift_.check(exchange.fingerprints, axes_.replicate);
  // The step size is 0 under braid's own optimisers. On GPUs, comparing it would make the host wait for the others.
  if (exchange.members.empty() || (exchange.step_size == 0 && !exchange.results.front().is_cpu())) return;
  step_size_checks_.push_back(
      exchange.done.then([counts, own = exchange.step_size, name = exchange.members.front()->parameter().name()] {
        constexpr float kRounding = 1e-3;
        if (!(std::abs(counts.const_data_ptr<float>()[counts.numel() - 1] - own) > kRounding * std::abs(own))) return;
        throw UsageError(
            "the ranks have updated their shards of '{}' with different learning rates; all-reduce a loss before it "
            "drives a scheduler such as ReduceLROnPlateau",
            name);
      }));
}

void Unit::check_step_sizes() { Future::all(std::exchange(step_size_checks_, {})).wait(); }

void Unit::abandon() {
  follow_zero_grad();
  reduction_ = Reduction::Idle;
  target_ = Accumulation::Reduced;
  scatter_due_ = false;
  backward_users_ = 0;
  step_size_checks_.clear();
  for (ShardedParameter& parameter : parameters_) parameter.discard();
  std::exchange(exchange_, {}).done.wait();
}

}  // namespace braid::detail
