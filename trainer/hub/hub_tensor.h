#pragma once

// Where braid's parameters are among the tensors of a Hugging Face file. Loading reads through a `HubTensor`'s view,
// and export writes through the same view.

#include <braid/models/decoder.h>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::train {

/// A block of a tensor, by the range of each of its first dimensions. The other dimensions are whole.
using Box = std::vector<Range>;

/// Returns the view of `box` in `whole`.
at::Tensor box_of(at::Tensor whole, const Box& box);

/// Whether the parameter of that name is a stack of matrices, with one for each routed expert.
bool is_stack_of_experts(std::string_view parameter);

/// A parameter's place in a stored tensor. The members describe the steps from the stored tensor to the parameter, in
/// order. With their defaults, the stored tensor is the parameter.
struct HubTensor {
  std::string name;

  /// If not 0, the stored tensor is a stack of this many along a new first dimension, and `index` selects one.
  int64_t stacked = 0;
  int64_t index = 0;

  bool transposed = false;  ///< Whether a matrix is stored as [in, out].

  /// If not empty, the rows belong to several parameters, which have these numbers of rows. `part` selects one.
  std::vector<int64_t> part_rows;
  size_t part = 0;
  /// The rows are this many equal groups, each of which has an equal share of every part, in order. With 1 the parts
  /// follow each other, and with as many groups as a part has rows, the parts are interleaved row by row.
  int64_t groups = 1;

  /// Returns the shape of the stored tensor that holds a parameter of `shape`.
  std::vector<int64_t> stored_shape(at::IntArrayRef shape) const;
  /// Returns the parameter. Unless there are several groups, it is a view of `stored`.
  at::Tensor read(const at::Tensor& stored) const;
  /// Copies `parameter` to its place in `stored`.
  void write(const at::Tensor& stored, const at::Tensor& parameter) const;
};

/// How a family's Hugging Face tensors differ from braid's parameters. The defaults are Llama's.
struct HubLayout {
  std::string prefix = "model.";  ///< Begins the name of every tensor but the head's.
  bool transposed = false;        ///< Whether the blocks' matrices are stored as [in, out].
  std::string qkv;      ///< If not empty, the module that holds `q_proj`, `k_proj` and `v_proj`, in that order.
  std::string gate_up;  ///< If not empty, the module that holds the MLP's gate and up projections.

  std::string routed_mlp = "mlp";  ///< The module that holds a block's router and experts.
  /// The modules of one expert that are its gate, up and down projections.
  std::array<std::string, 3> expert_modules = {"gate_proj", "up_proj", "down_proj"};
  /// Whether the experts are stored as transformers 5 holds them in memory, in `mlp.experts.gate_up_proj` and
  /// `mlp.experts.down_proj`. The two members above then have no effect.
  bool fused_experts = false;
  /// Whether transformers expects empty tensors for the shared experts of a model that has none.
  bool always_has_shared_experts = false;

  /// Returns the place of the parameter or buffer that has the name `parameter` in `model`, which must be resolved. For
  /// a stack of experts, it is the place of the matrix of `expert`.
  HubTensor place(const DecoderConfig& model, const std::string& parameter, int64_t expert = 0) const;
  /// Returns the tensors without elements that transformers expects besides the parameters.
  NamedTensors empty_tensors(const DecoderConfig& model) const;
};

/// Puts stored tensors together from their parameters, which may come in any order.
class HubTensorAssembler {
 public:
  /// Returns the stored tensor if `parameter` was its last missing part.
  std::optional<at::Tensor> add(const HubTensor& place, const at::Tensor& parameter);

 private:
  struct Unfinished {
    at::Tensor stored;
    int64_t written = 0;  ///< The number of its elements that have been written.
  };
  std::map<std::string, Unfinished> unfinished_;
};

}  // namespace braid::train
