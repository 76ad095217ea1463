#include <braid/pipeline/pipeline.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include "comm/static_graph.h"
#include "nn/partial_sums.h"
#include "nn/stock_calls.h"
#include "pipeline/runtime.h"
#include "pipeline/ties.h"
#include "support/choices.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

namespace braid {
namespace {

schedule::Schedule generate_for(const Stages& stages, std::string_view name, int microbatches, const Group& group) {
  const auto count = static_cast<int>(stages.size());
  if (count == 0 || count % group.size() != 0) {
    throw UsageError("{} stages cannot be shared equally by {} ranks; cut the model into a multiple of {} stages",
                     count, group.size(), group.size());
  }
  return schedule::generate(
      name, {.ranks = group.size(), .microbatches = microbatches, .stages_per_rank = count / group.size()});
}

/// NCCL connects two ranks at their first transfer, and blocks until both have come to it. In this order no pair waits
/// for another forever.
void connect_adjacent_ranks(const Group& group, const std::vector<int>& placement) {
  if (group.backend() != Backend::Nccl) return;
  for (size_t stage = 1; stage < placement.size(); ++stage) {
    const int from = placement[stage - 1];
    const int to = placement[stage];
    const at::Tensor token = at::zeros({1}, group.device());
    if (from != to && group.rank() == from) group.send(token, to).wait();
    if (from != to && group.rank() == to) group.recv(token, from).wait();
  }
}

}  // namespace

struct Pipeline::State : std::enable_shared_from_this<State> {
  detail::Program training;
  detail::Program evaluation;
  detail::StaticGraph training_graph;
  detail::StaticGraph evaluation_graph;
  int microbatches = 0;
  Layers layers;
  std::vector<std::string> values_read;  // By any layer of the model.
  std::shared_ptr<detail::Ownership> ownership;
  detail::TieGroups tie_groups;
  bool trained_last = false;  // Whether this is the last pipeline to have trained on its group.
  bool can_evaluate = false;  // Whether every rank has the values of its stages without fetching any.

  // Not in the constructor, which builds no layer. Pipelines may share parameters, so each connects again after another
  // has trained. Returns the tensors that an evaluation has only borrowed.
  std::vector<detail::Ownership::Member> connect(bool trains) {
    if (trains ? trained_last : can_evaluate) return {};
    auto fetched = detail::connect_parameters(*ownership, training.group, trains, tie_groups);
    connect_adjacent_ranks(training.group, training.placement);
    if (!trains && fetched) return std::move(*fetched);

    thread_local std::vector<std::weak_ptr<State>> connected;
    std::erase_if(connected, [&](const std::weak_ptr<State>& weak) {
      const auto other = weak.lock();
      if (trains && other && other->training.group == training.group) other->trained_last = other->can_evaluate = false;
      return !other || !other->can_evaluate;
    });
    connected.push_back(weak_from_this());
    trained_last = trains;
    can_evaluate = true;
    return {};
  }

  StepResult run(const detail::Program& program, const std::vector<Batch>& data, const StepOptions& options) {
    check(data, options);
    const Parameters own = braid::parameters(layers);
    const auto give_back = c10::make_scope_exit(
        [borrowed = connect(program.trains)] { std::ranges::for_each(borrowed, detail::Ownership::disown); });
    detail::StaticGraph* const graph = &program == &training ? &training_graph : &evaluation_graph;
    const detail::StaticGraph::Step step(options.static_graph ? graph : nullptr);
    if (program.trains) ownership->claim();
    if (program.trains) detail::begin_partial_sums(own);
    StepResult result = detail::run_program(program, data, options);
    if (program.trains) detail::finish_partial_sums(own);
    if (program.trains && program.group.size() > 1) std::ranges::for_each(own, detail::mark_partial_gradient);

    // The other ranks need not have been given the loss function.
    const at::Tensor has_loss = at::scalar_tensor(result.loss.defined(), at::kBool);
    const at::Tensor loss = at::zeros({}, at::dtype(at::kDouble).device(program.group.device()));
    if (result.loss.defined()) loss.copy_(result.loss);
    const Future shared = program.group.broadcast({loss, has_loss}, program.placement.back());
    const bool must_have_loss = program.trains || program.adds_loss();
    (must_have_loss ? shared.device_part() : shared).wait();
    if (must_have_loss || has_loss.is_nonzero()) result.loss = loss;
    return result;
  }

  void check(const std::vector<Batch>& data, const StepOptions& options) const {
    if (std::ssize(data) != microbatches) {
      throw UsageError("the schedule has {} microbatches, but was given {}", microbatches, data.size());
    }
    if (!options.merge.empty() && !options.keep_outputs) {
      throw UsageError("StepOptions::merge has no effect without keep_outputs; set that too");
    }
    const auto check_name = [this](const std::string& name) {
      if (std::ranges::find(values_read, name) == values_read.end()) {
        throw UsageError("no layer reads the named input '{}'; {}", name, detail::suggest(name, values_read));
      }
    };
    for (const auto& [name, dim] : options.split.named) check_name(name);
    for (const auto& [name, tensor] : data[0].named) check_name(name);
  }
};

Pipeline::Pipeline(Stages stages, const schedule::Schedule& schedule, Group group, Loss loss)
    : state_(std::make_shared<State>()) {
  const schedule::Schedule compiled = schedule::compile(schedule);
  if (std::ssize(compiled.ranks) != group.size()) {
    throw UsageError("the schedule is for {} ranks, but group '{}' has {}", compiled.ranks.size(), group.name(),
                     group.size());
  }
  if (compiled.stages() != std::ssize(stages)) {
    throw UsageError("the schedule has {} stages, but the model is cut into {}; give {} split points",
                     compiled.stages(), stages.size(), compiled.stages() - 1);
  }
  const int rank = group.rank();
  state_->microbatches = compiled.microbatches();
  state_->training = {.group = std::move(group),
                      .stages = detail::connect_stages(std::move(stages)),
                      .placement = compiled.placement(),
                      .actions = compiled.ranks[rank],
                      .trains = compiled.trains(),
                      .loss = std::move(loss)};
  state_->evaluation = state_->training;
  state_->evaluation.actions = schedule::compile(schedule::forward_only(compiled)).ranks[rank];
  state_->evaluation.trains = false;

  std::set<std::string> values_read;
  for (size_t stage = 0; stage < state_->training.stages.size(); ++stage) {
    for (const Layer& layer : state_->training.stages[stage].layers) {
      if (state_->training.placement[stage] == rank) state_->layers.push_back(layer);
      values_read.insert(layer.reads().begin(), layer.reads().end());
    }
  }
  state_->values_read.assign(values_read.begin(), values_read.end());
  state_->ownership = detail::Ownership::of(state_->training, {state_, &state_->training.group});
}

Pipeline::Pipeline(const Stages& stages, std::string_view schedule, int microbatches, const Group& group, Loss loss)
    : Pipeline(stages, generate_for(stages, schedule, microbatches, group), group, std::move(loss)) {}

Pipeline::State& Pipeline::state() const {
  if (!state_) throw UsageError("this Pipeline has been moved from; use the one that it was moved to");
  return *state_;
}

const Layers& Pipeline::layers() const { return state().layers; }

StepResult Pipeline::step(const Batch& batch, const StepOptions& options) {
  return step_microbatches(split_batch(batch, state().microbatches, options.split), options);
}

StepResult Pipeline::evaluate(const Batch& batch, const StepOptions& options) {
  return evaluate_microbatches(split_batch(batch, state().microbatches, options.split), options);
}

StepResult Pipeline::step_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options) {
  const detail::Program& program = state().training;
  if (!program.trains) throw UsageError("the schedule has no backward actions; call evaluate, or add them");
  if (!program.loss && !program.adds_loss() && program.placement.back() == program.group.rank()) {
    throw UsageError("a training step needs a loss function; pass one to the Pipeline, or call evaluate");
  }
  return state().run(program, microbatches, options);
}

StepResult Pipeline::evaluate_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options) {
  return state().run(state().evaluation, microbatches, options);
}

}  // namespace braid
