#pragma once

#include "data_parallel/sharded_layer.h"
#include "torch_internals/autograd.h"

#include <memory>

namespace braid::detail {

/// Two autograd nodes that tell a layer when backward enters one of its calls and when it leaves it.
///
/// The entrance lies across the outputs, and has an edge to the exit, which has edges to the inputs. No gradient flows
/// along those, but they give every rank the same graph of gates, whatever its layer did in between. The exit is older
/// than every node of the call, and the engine runs the newest first, so it runs when all of them have.
///
/// Under `create_graph`, the backward of a call records new nodes, which use the layer's parameters too. That backward
/// is therefore a call in its turn, with gates of its own. Its exit is made when the first entrance runs. Its results
/// leave from any node, so each node's results get an entrance.
class Gates {
 public:
  /// Before the call.
  Gates(ShardedLayer::Ptr layer, const Tensors& inputs);

  /// After the call, with gradients enabled. Returns false if there is nothing to run backward through. `trains` says
  /// whether the layer has a parameter that is not frozen, which it may have used on another rank.
  bool attach(Tensors& outputs, bool trains) const;

  /// What the gates of one call share.
  struct Call;

 private:
  std::shared_ptr<Call> call_;
};

/// Whether the running backward has yet to come to a call of one of the unit's users. It is at `exit`.
bool has_earlier_call(const Unit& unit, const Node* exit);

}  // namespace braid::detail
