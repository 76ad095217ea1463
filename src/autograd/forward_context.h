#pragma once

#include <braid/comm/types.h>

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace braid::detail {

class BatchMeans;
struct SequenceSplit;

/// Which of a step's cross-entropies comes next, for the `BatchMeans` that gives each its divisor.
struct NextMean {
  BatchMeans* means = nullptr;  ///< Null outside a step, and in a step that leaves cross-entropies as they are.
  int microbatch = 0;
  int caller = 0;
  int call = 0;
};

/// What a pipeline step knows of the loss to which its layers add their terms.
enum class StepLoss : uint8_t { Unknown, Mean, Sum };

/// braid's own thread-local modes. A mode that a forward pass reads belongs here, so that recomputation restores it.
struct ForwardModes {
  bool plain_operators = false;  ///< An `ops::PlainScope` is open.
  bool tensor_parallel = false;  ///< A layer of a tensor-parallel model is running.
  bool in_forward = false;       ///< A `ForwardScope` is open.
  /// The whole length of a `sharded_sequence`, once the running forward has learned it.
  std::optional<int64_t> sequence_length;
  std::optional<at::ScalarType> compute_dtype;  ///< That of the running layer, inside a `MixedDtypesScope`.
  /// A layer is being recomputed for a second derivative, so the graph of this run outlives the running backward.
  bool graph_lasts = false;
  NextMean next_mean;
  StepLoss step_loss = StepLoss::Unknown;
  at::Tensor sample_keys;  ///< The keys of the running layer's samples, if its LoRA adapters have dropout.
  /// How context parallelism has cut the running forward's sequence. Null while the tensors are whole.
  std::shared_ptr<const SequenceSplit> sequence_split;
  /// The same inside a `ContextParallel` module, whose tensors are whole although only this rank's queries count.
  std::shared_ptr<const SequenceSplit> own_queries;
  bool attended_across_ranks = false;  ///< The running forward has called a `ContextParallel` module.
};

ForwardModes& forward_modes();

/// Spans one forward pass of a model. What the outermost scope's pass has learned is forgotten when that scope ends.
class ForwardScope {
 public:
  ForwardScope() : outermost_(!std::exchange(forward_modes().in_forward, true)) {}
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;
  ~ForwardScope();

 private:
  bool outermost_;
};

/// Everything that a forward pass sees besides its inputs and parameters: LibTorch's and braid's thread-local modes,
/// the random generators, and the module's buffers.
class ForwardContext {
 public:
  /// Runs `forward`, and saves the context in which it began. The context keeps a copy of the buffers on a GPU, and
  /// of those generators and other buffers that `forward` has changed.
  ForwardContext(const Tensors& inputs, const Tensors& buffers, c10::function_ref<void()> forward);

  /// Runs `forward` in the saved context, and then puts the present context back.
  void restore(c10::function_ref<void()> forward) const;

 private:
  at::ThreadLocalState thread_;
  ForwardModes modes_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace braid::detail
