#pragma once

#include "nn/layer_state.h"
#include "pipeline/runtime.h"
#include "torch_internals/tensor.h"

#include <memory>
#include <unordered_map>

namespace braid::detail {

/// Knows which parameters and buffers of a pipeline's model belong to this rank's stages, and which to other ranks'.
///
/// A tensor that several layers hold has the name that the first of those layers gives it, on every rank. That is how
/// ranks recognise a tied weight, although each has its own copy. A deferred layer of another rank is looked into only
/// if one of this rank's layers holds a tensor that was made outside any deferred layer.
class Ownership : public std::enable_shared_from_this<Ownership> {
 public:
  struct Member {
    Parameter tensor;        ///< Under its name in the whole model.
    size_t first_layer = 0;  ///< The index, in the model, of the first layer that holds the tensor.
    bool is_buffer = false;
    bool own = false;  ///< Whether any of this rank's layers holds the tensor.
  };

  /// Watches each layer from when it is built. `pipeline` is the pipeline's group, and expires with the pipeline.
  static std::shared_ptr<Ownership> of(const Program& program, const std::shared_ptr<const Group>& pipeline);

  /// The tensors of the layers that are built, in the order of their first appearance.
  const std::vector<Member>& members() const { return members_; }

  /// Whether a member has its name from another rank's layer or from `set_name`, so that sharing the name is meant.
  bool is_tied_on_purpose(const Member& member) const;

  /// Records that this rank trains its own members from now on, and hides its copies of the others.
  void claim();

  /// Hides a member that an evaluation has borrowed from the rank that trains it.
  static void disown(const Member& member);

 private:
  struct WatchedLayer {
    std::weak_ptr<LayerState> state;
    bool own = false;
  };

  void on_built(size_t index);
  void look_into_unbuilt_layers(size_t end);
  Member& add(const Parameter& tensor, size_t layer, bool is_buffer);
  void on_fill(size_t member);

  std::weak_ptr<const Group> pipeline_;
  std::vector<WatchedLayer> layers_;
  std::vector<Member> members_;
  std::unordered_map<TensorId, size_t> member_of_;
  size_t own_layers_to_build_ = 0;
  size_t looked_into_ = 0;  // The number of layers, from the first, whose shared tensors are known.
  bool is_whole_model_ = false;
  std::optional<uint64_t> reveals_;  // The `reveal_count` when `on_fill` last hid the other ranks' members.
  bool diverged_ = false;            // Whether the ranks have begun to change their own members.
};

}  // namespace braid::detail
