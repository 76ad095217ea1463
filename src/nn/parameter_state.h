#pragma once

// What the transformations record about a parameter, and their means of changing it.

#include <braid/nn/dropout.h>
#include <braid/nn/parameter.h>
#include <braid/nn/precision.h>

#include "autograd/gradient_sink.h"
#include "torch_internals/tensor.h"

#include <functional>
#include <memory>
#include <optional>

namespace braid::detail {

/// Which ranks of a pipeline have the current value of a parameter or a buffer.
enum class Residence : uint8_t {
  Everywhere,  ///< No pipeline has changed the value.
  Here,        ///< One of this rank's stages trains the value.
  Elsewhere,   ///< Only other ranks' stages train the value, so this rank's copy is out of date.
};

/// The LoRA adapter of a weight [out, in], which adds `scale * dropout(x) @ down.T @ up.T` to the weight's product.
struct Adapter {
  at::Tensor down;  ///< PEFT's `lora_A`, [rank, in]. The adapters of fused modules share this tensor.
  at::Tensor up;    ///< PEFT's `lora_B`, [out, rank].
  double scale = 1;
  std::shared_ptr<DropoutImpl> dropout;  ///< Null without dropout.
};

struct BatchNormPeers;

/// The tensor owns its state, so the state survives `Module::to` and `torch::load`.
struct ParameterState : GradientKeeper {
  void operator()(const at::Tensor& tensor) override;

  std::string explicit_name;
  std::optional<Init> init;
  bool has_value = true;

  /// The whole shape and this rank's offsets in it, once `keep_box` has been called.
  std::optional<std::vector<int64_t>> shape;
  std::vector<int64_t> offsets;
  at::Tensor local;  ///< Undefined while it is the module's tensor, which must not own itself.
  std::vector<Placement> placements;
  std::vector<Group> token_axes;  ///< The groups whose ranks a plan has given different tokens.
  Group cut_over;                 ///< The token axis over which the parameter is sharded, or else a group of one.
  bool trains = true;             ///< The `requires_grad` on which `local` and the module's tensor last agreed.

  /// Set if `add_lora` has frozen the parameter: the dtype that it had then. Such a parameter needs no master weight.
  std::optional<at::ScalarType> frozen_in;
  std::optional<Adapter> adapter;
  std::shared_ptr<BatchNormPeers> batch_norm;  ///< Set on the running mean of a synchronised batch norm.

  Precision precision;
  at::Storage working_storage;  ///< The memory of the module's tensor, if that is a cast of the master weight.
  int working_users = 0;        ///< The module's tensor has that memory while this is above 0, and throws otherwise.
  bool fully_sharded = false;
  at::Tensor unsharded_gradient;  ///< Under FSDP, the sum of this rank's gradients that no reduction has taken yet.

  Residence residence = Residence::Everywhere;
  std::weak_ptr<const void> remote_pipeline;  ///< Lives as long as a pipeline that has the tensor only on other ranks.
  std::weak_ptr<const void> local_pipeline;   ///< Lives as long as a pipeline that has the tensor on this rank.
  std::optional<Group> tie;                   ///< The ranks of a pipeline that all train the tensor.

  std::function<void()> on_gradient;  ///< Called after backward has added to the gradient. `DataParallel` sets it.
  std::function<void()> on_fill;      ///< Called after `Parameter::fill`. A `Pipeline` sets it.
};

/// The state of a tensor, or null if no `Parameter` has been made of that tensor.
ParameterState* find_state(const at::Tensor& tensor);

/// The adapter of a weight, or null if it has none.
const Adapter* adapter_of(const at::Tensor& weight);

/// Makes `local` the box that this rank keeps. The new box begins `start` elements further along `dim` than the old
/// one. A transformation that shrinks the module's tensor passes that tensor, before it shrinks it.
void keep_box(const Parameter& parameter, const at::Tensor& local, int64_t dim = 0, int64_t start = 0);

void add_placement(const Parameter& parameter, Placement placement);

/// Removes the placement on `group`, which must be a group that its transformation has made for itself.
void remove_placement(const Parameter& parameter, const Group& group);

/// Applies a `requires_grad_` on the module's tensor or on `local()` to both. Returns whether the parameter trains.
bool follow_freezing(const Parameter& parameter);

/// Throws the UsageError for a `backward` with `create_graph`, whose gradients cannot be reduced or cast.
[[noreturn]] void refuse_gradient_with_graph(const Parameter& parameter);

/// The dtype in which backward leaves `local().grad()`.
at::ScalarType gradient_dtype(const Parameter& parameter);

/// `name` after `prefix` and a dot, where both are there.
std::string qualified_name(const std::string& prefix, const std::string& name);

}  // namespace braid::detail
