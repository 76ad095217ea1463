#include "autograd/backward_end.h"

#include <braid/comm/types.h>

#include "torch_internals/autograd.h"

#include <utility>

namespace braid::detail {

// The engine calls back at the end of a run, nested or not. A run is nested if a node is still executing at its end.
// The request is then parked in a hook of that node, which renews it in the enclosing run. A run that throws destroys
// its callbacks uncalled, so each place holds a ticket, and a request that has lost its tickets was abandoned.
struct BackwardEnd::State : std::enable_shared_from_this<State> {
  using Ticket = std::shared_ptr<int>;

  struct Renewal : NodePostHook {
    Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
      const auto owner = std::exchange(state, {}).lock();
      if (owner && owner->parked.lock() == ticket) {
        owner->parked.reset();
        owner->request();
      }
      return outputs;
    }

    std::weak_ptr<State> state;
    Ticket ticket = std::make_shared<int>();
  };

  void request() {
    if (!queued.expired()) return;
    const Ticket ticket = std::make_shared<int>();
    queue_backward_callback([state = weak_from_this(), ticket] {
      if (const auto owner = state.lock()) owner->run_ended();
    });
    queued = ticket;
    requested = true;
  }

  void run_ended() {
    queued.reset();
    const auto node = running_node();
    if (!node) {
      requested = false;
      callback(std::exchange(parked, {}).expired());
    } else if (parked.expired()) {
      auto renewal = std::make_unique<Renewal>();
      renewal->state = weak_from_this();
      parked = renewal->ticket;
      node->add_post_hook(std::move(renewal));
    }
  }

  std::function<void(bool)> callback;
  bool requested = false;
  std::weak_ptr<int> queued;
  std::weak_ptr<int> parked;
};

BackwardEnd::BackwardEnd(std::function<void(bool)> callback) : state_(std::make_shared<State>()) {
  state_->callback = std::move(callback);
}

void BackwardEnd::request() { state_->request(); }

bool BackwardEnd::abandoned() {
  if (in_backward() && !(state_->queued.expired() && state_->parked.expired())) return false;
  state_->queued.reset();
  state_->parked.reset();
  return std::exchange(state_->requested, false);
}

}  // namespace braid::detail
