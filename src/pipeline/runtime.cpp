#include "pipeline/runtime.h"

#include <braid/monitor/timeline.h>
#include <braid/nn/backward.h>

#include "autograd/forward_context.h"
#include "autograd/graph.h"
#include "monitor/record.h"
#include "nn/residence.h"
#include "pipeline/batch_means.h"
#include "pipeline/channel.h"
#include "torch_internals/autograd.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <unordered_set>

namespace braid::detail {
namespace {

using schedule::Action;
using schedule::Kind;

// A leaf may not be changed in place, but a layer is free to do that to what the layer before it returned.
at::Tensor writable_alias(const at::Tensor& leaf) {
  if (!needs_gradient(leaf)) return leaf;
  at::Tensor alias = leaf.detach();
  set_history(alias, identity_node(leaf));
  return alias;
}

// Backward needs an output's place in the graph, and not its elements.
at::Tensor without_elements(const at::Tensor& output) {
  at::Tensor hollow = at::empty({0}, output.options());
  if (needs_gradient(output)) {
    set_gradient_edge(hollow, gradient_edge(output));
  }
  return hollow;
}

// One step on one rank.
class Runtime {
 public:
  Runtime(const Program& program, const std::vector<Batch>& microbatches, const StepOptions& options)
      : program_(program), microbatches_(microbatches), options_(options), means_(microbatches) {
    for (const Batch& microbatch : microbatches) samples_.push_back(samples(microbatch, options.split));
    all_samples_ = std::reduce(samples_.begin(), samples_.end());
    for (int stage = 0; stage <= last_stage(); ++stage) {
      if (is_here(stage)) progress_[stage] = {program.stages[stage].listeners(), microbatches.size()};
    }
    if (is_here(last_stage())) finished_.resize(microbatches.size());
  }

  StepResult run() {
    for (const auto& [stage, progress] : progress_) notify(stage, &StepHooks::begin_step);
    Record& record = *Record::of_this_thread();
    for (const Action& action : program_.actions) {
      const std::string name = schedule::to_string(action);
      record.set_action(name);
      const Timeline::Scope span(is_compute(action.kind) ? Timeline::Kind::Compute : Timeline::Kind::Communication,
                                 name);
      execute(action);
    }
    record.set_action("");
    for (auto& [rank, peer] : peers_) peer.channel.flush();
    for (const auto& [stage, progress] : progress_) notify(stage, &StepHooks::end_step);
    means_.check();
    return result();
  }

 private:
  // A message is known by the compute action that consumes it.
  struct Address {
    int stage;
    bool backward;
    int microbatch;

    auto operator<=>(const Address&) const = default;
  };

  struct Peer {
    Channel channel;
    std::deque<Address> expected;
  };
  struct Progress {
    std::vector<std::shared_ptr<StepHooks>> listeners;
    size_t backwards_left = 0;
  };
  // What a stage keeps of a microbatch between its actions.
  struct InFlight {
    Tensors inputs;
    Tensors outputs;
    std::optional<WeightPass> weight_pass;
  };
  // What the last stage keeps of it for the result.
  struct Finished {
    at::Tensor loss;
    double weight = 0;
    Tensors outputs;
  };

  int last_stage() const { return static_cast<int>(program_.stages.size()) - 1; }
  bool is_here(int stage) const { return program_.placement[stage] == program_.group.rank(); }

  void execute(const Action& action) {
    const auto [stage, kind, microbatch] = action;
    switch (kind) {
      case Kind::Forward:
        return forward(stage, microbatch);
      case Kind::Backward:
        return backward(stage, microbatch, Pass::Full);
      case Kind::Input:
        return backward(stage, microbatch, Pass::Inputs);
      case Kind::Weight:
        return backward(stage, microbatch, in_flight_.at({stage, microbatch}).weight_pass ? Pass::Weights : Pass::Full);
      case Kind::SendForward:
        return peer(stage + 1).channel.send(take({stage + 1, false, microbatch}));
      case Kind::SendBackward:
        return peer(stage - 1).channel.send(take({stage - 1, true, microbatch}));
      case Kind::RecvForward:
        return expect(peer(stage - 1), {stage, false, microbatch});
      case Kind::RecvBackward:
        return expect(peer(stage + 1), {stage, true, microbatch});
      case Kind::Unshard:
        return notify(stage, &StepHooks::unshard);
      case Kind::Reshard:
        return notify(stage, &StepHooks::reshard);
      case Kind::ReduceGrad:
        return notify(stage, &StepHooks::reduce_gradients);
    }
  }

  void notify(int stage, void (StepHooks::*event)()) {
    for (const auto& listener : progress_.at(stage).listeners) std::invoke(event, *listener);
  }

  Peer& peer(int stage) {
    const int rank = program_.placement[stage];
    return peers_.try_emplace(rank, Peer{.channel = Channel(program_.group, rank)}).first->second;
  }

  // NCCL's receive is posted here, where the schedule has proved it safe, and then overlaps the next actions. Later,
  // the sender's kernel would stay on its GPU, and block any call there that waits for an idle device. The other
  // backends move data with the cores that compute, so for them a message is read only when an action needs it.
  void expect(Peer& sender, const Address& address) const {
    sender.expected.push_back(address);
    if (program_.group.backend() == Backend::Nccl) sender.channel.post();
  }

  Message take(const Address& address) {
    while (!mailbox_.contains(address)) {
      Peer& sender = peer(address.stage + (address.backward ? 1 : -1));
      mailbox_[sender.expected.front()] = sender.channel.receive();
      sender.expected.pop_front();
    }
    return std::move(mailbox_.extract(address).mapped());
  }

  void forward(int stage, int microbatch) {
    const Batch& batch = microbatches_[microbatch];
    Message message = stage == 0 ? Message() : take({stage, false, microbatch});
    if (message.share == 0 && all_samples_ > 0) {
      message.share = static_cast<double>(samples_[microbatch]) / static_cast<double>(all_samples_);
    }
    const double share = message.share > 0 ? message.share : 1.0 / static_cast<double>(microbatches_.size());
    Tensors outputs;
    with_batch_means(stage, microbatch, share, [&] {
      StepLoss& mode = forward_modes().step_loss;
      const auto put_back = c10::make_scope_exit([&, outer = std::exchange(mode, step_loss())] { mode = outer; });
      outputs = program_.stages[stage].forward(
          stage == 0 ? batch.inputs : each_defined(message.tensors, writable_alias), batch.named);
    });

    if (stage == last_stage()) {
      outputs = {finish(microbatch, std::move(outputs), share)};
    } else {
      mailbox_[{stage + 1, false, microbatch}] = {each_defined(outputs, new_leaf), message.share};
    }
    if (program_.trains) {
      in_flight_[{stage, microbatch}] = {std::move(message.tensors), each_defined(outputs, without_elements)};
    }
  }

  StepLoss step_loss() const {
    if (options_.loss == StepOptions::Loss::Sum) return StepLoss::Sum;
    return program_.loss ? StepLoss::Mean : StepLoss::Unknown;
  }

  // Returns the microbatch's loss.
  at::Tensor finish(int microbatch, Tensors outputs, double share) {
    at::Tensor loss;
    if (program_.adds_loss()) {
      loss = outputs.back();
      outputs.pop_back();
    }
    Finished& finished = finished_[microbatch];
    if (options_.keep_outputs) finished.outputs = each_defined(outputs, std::mem_fn(&at::Tensor::detach));
    if (program_.loss) {
      const at::Tensor term = call_loss_function(microbatch, outputs, share);
      loss = loss.defined() ? loss + term : term;
    }
    if (!loss.defined()) return loss;
    finished.weight = options_.loss_scale * (options_.loss == StepOptions::Loss::Sum ? 1.0 : share);
    finished.loss = loss.detach();
    return loss;
  }

  at::Tensor call_loss_function(int microbatch, const Tensors& outputs, double share) {
    at::Tensor loss;
    with_batch_means(BatchMeans::kLossFunction, microbatch, share,
                     [&] { loss = program_.loss(outputs, microbatches_[microbatch].targets); });
    if (!loss.defined() || loss.numel() != 1) {
      throw UsageError("the loss function must return one number, but returned {}; take its mean or its sum",
                       loss.defined() ? fmt::format("a tensor of shape {}", loss.sizes().vec()) : "nothing");
    }
    return loss.reshape({});
  }

  void with_batch_means(int caller, int microbatch, double share, c10::function_ref<void()> function) {
    options_.loss == StepOptions::Loss::Mean ? means_.run(caller, microbatch, share, function) : function();
  }

  Tensors output_gradients(int stage, int microbatch, const Tensors& outputs) {
    if (stage == last_stage()) return {at::full_like(finished_[microbatch].loss, finished_[microbatch].weight)};
    Tensors gradients = take({stage, true, microbatch}).tensors;
    program_.stages[stage].agree_on_gradients(outputs, gradients);
    return gradients;
  }

  void backward(int stage, int microbatch, Pass pass) {
    auto entry = in_flight_.extract({stage, microbatch});
    auto& [inputs, outputs, weight_pass] = entry.mapped();
    const Tensors gradients = pass == Pass::Weights ? Tensors() : output_gradients(stage, microbatch, outputs);

    auto& [listeners, backwards_left] = progress_.at(stage);
    const bool last = pass != Pass::Inputs && --backwards_left == 0;
    for (auto it = listeners.rbegin(); it != listeners.rend(); ++it) (*it)->begin_backward(pass, last);
    Message message;
    if (pass == Pass::Full) {
      message.tensors = stage_backward(outputs, gradients, inputs);
    } else if (pass == Pass::Inputs) {
      std::tie(message.tensors, in_flight_[entry.key()].weight_pass) = backward_inputs(outputs, gradients, inputs);
    } else if (weight_pass) {
      backward_weights(std::move(*weight_pass));
    }
    for (auto it = listeners.rbegin(); it != listeners.rend(); ++it) (*it)->end_backward(pass, last);

    if (stage > 0 && pass != Pass::Weights) mailbox_[{stage - 1, true, microbatch}] = std::move(message);
  }

  StepResult result() {
    StepResult result;
    std::vector<Tensors> outputs;
    for (Finished& finished : finished_) {
      outputs.push_back(std::move(finished.outputs));
      if (!finished.loss.defined()) continue;
      result.losses.push_back(finished.loss);
      const at::Tensor term = finished.loss.to(at::kDouble) * finished.weight;
      result.loss = result.loss.defined() ? result.loss + term : term;
    }
    if (options_.keep_outputs) result.outputs = merge_outputs(outputs, options_.merge);
    return result;
  }

  const Program& program_;
  const std::vector<Batch>& microbatches_;
  const StepOptions& options_;
  BatchMeans means_;
  std::vector<int64_t> samples_;
  int64_t all_samples_ = 0;

  std::map<int, Progress> progress_;  // For this rank's stages.
  std::map<int, Peer> peers_;
  std::map<Address, Message> mailbox_;
  std::map<std::pair<int, int>, InFlight> in_flight_;
  std::vector<Finished> finished_;
};

}  // namespace

StepResult run_program(const Program& program, const std::vector<Batch>& microbatches, const StepOptions& options) {
  const at::AutoGradMode gradients(program.trains);
  try {
    return Runtime(program, microbatches, options).run();
  } catch (const c10::Error& error) {
    rethrow_if_hidden(error);
    throw;
  }
}

}  // namespace braid::detail
