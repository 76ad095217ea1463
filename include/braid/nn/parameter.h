#pragma once

#include <braid/comm/group.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace braid {

/// The distribution of a parameter's first values: normal, or constant if `std` is 0.
struct Init {
  double mean = 0;
  double std = 0;
  double cut = 0;  ///< Truncates at this many standard deviations; 0 for not at all.
};

/// How a parameter lies along one axis of the mesh.
struct Placement {
  Group group;
  bool sharded = false;   ///< The ranks hold disjoint boxes. Otherwise each holds the same box.
  bool partial = false;   ///< Backward leaves each rank with one term of the gradient, and a step sums them.
  bool repeated = false;  ///< Although `sharded`, a lower rank holds this box too. A further axis joins the two.
};

/// A module's parameter, and its place in the whole model: its global name and shape, the box of it that this rank
/// keeps, and how it lies along each axis. Initialisation, clipping and the optimiser work from this alone.
///
/// A handle: what it records belongs to the tensor, and lasts as long as the tensor does.
class Parameter {
 public:
  /// The parameter that `tensor` is. At first it is whole, has no name and lies on no axis.
  explicit Parameter(at::Tensor tensor);

  /// A parameter whose memory stays untouched until `initialize` or `assign` fills the box that this rank keeps.
  Parameter(at::IntArrayRef shape, const Init& init);

  const std::string& name() const;
  /// Has no effect on a parameter that has a name, so a tied weight keeps its first. Parameters of the same name in
  /// several stages of a pipeline are tied.
  void set_name(std::string name) const;

  /// The shape of the whole parameter.
  at::IntArrayRef shape() const;
  /// The tensor that the module computes with.
  const at::Tensor& tensor() const { return tensor_; }
  /// The box that this rank keeps: what an optimiser updates, and whose `grad()` is the finished gradient. It is
  /// `tensor()` itself, unless `keep` was called.
  const at::Tensor& local() const;
  /// The global index of the first element of `local()`.
  at::IntArrayRef offsets() const;
  /// The view of this rank's box in a tensor of the whole `shape()`.
  at::Tensor box_in(const at::Tensor& whole) const;
  const std::vector<Placement>& placements() const;
  /// Whether this rank's is the one copy of its box that counts: that of rank 0 on every replicated axis.
  bool is_primary() const;
  /// False until a parameter that was made from an `Init` has been filled.
  bool has_value() const;

  /// Fills the box with values that depend only on `seed`, the name and the global index. A parameter that was not
  /// made from an `Init` keeps the values that its module gave it.
  void initialize(uint64_t seed) const;
  /// Fills the box from the whole parameter, of any dtype. Reads nothing outside the box.
  void assign(const at::Tensor& whole) const;
  /// Has `write` fill the box.
  void fill(const std::function<void(const at::Tensor& box)>& write) const;
  /// The whole of something that is laid out as `local()` is: itself, its gradient, or optimiser state. An undefined
  /// `box` stands for zeros. Collective over the sharded axes.
  at::Tensor gather(const at::Tensor& box) const;

  // For transformations that distribute a parameter.

  /// Records one more axis.
  void place(Placement placement) const;
  /// Makes `local` the box that this rank keeps. It begins `start` elements further along `dim` than the last one.
  /// A transformation that shrinks `tensor()` itself passes that.
  void keep(const at::Tensor& local, int64_t dim, int64_t start) const;

  bool operator==(const Parameter& other) const { return tensor_.is_same(other.tensor_); }

 private:
  struct State;

  at::Tensor tensor_;
  State* state_;  // Owned by the tensor.
};

using Parameters = std::vector<Parameter>;

/// The parameters of a module and its children, each once. Those without a name get theirs in the module, after
/// `prefix` and a dot.
Parameters parameters(const torch::nn::Module& module, const std::string& prefix = "");

/// Each parameter's `local()`, as a `torch::optim` optimiser takes them.
Tensors local_tensors(const Parameters& parameters);

/// Initialises each parameter; see `Parameter::initialize`.
void initialize(const Parameters& parameters, uint64_t seed);

}  // namespace braid
