#pragma once

/// \file
/// A parameter together with its place in the whole model.

#include <braid/comm/group.h>

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace braid {

class Parameter;

namespace detail {
struct ParameterState;
ParameterState& state_of(const Parameter& parameter);
}  // namespace detail

/// The distribution of a parameter's initial values: normal, or constant if `std` is 0.
struct Init {
  double mean = 0;  ///< The mean of the distribution, or the constant.
  double std = 0;   ///< The standard deviation before any truncation.
  double cut = 0;   ///< The distribution is truncated at this many standard deviations. 0 leaves it whole.
};

/// How a parameter is distributed over one axis of the mesh, as a DTensor's placement says.
struct Placement {
  Group group;            ///< The ranks along the axis.
  bool sharded = false;   ///< The ranks hold disjoint boxes of the parameter. Otherwise each holds the same box.
  bool partial = false;   ///< Backward leaves each rank with one term of the gradient, and the step sums those terms.
  bool repeated = false;  ///< Although the axis is `sharded`, a lower rank holds this rank's box too.
};

/// A module's parameter, with its name and its place in the whole model: its global shape, this rank's *box*, and its
/// placement on each axis. The box is the local shard, as `DTensor.to_local()` gives it: a rectangular part of the
/// whole parameter. Initialisation, clipping, optimisers and checkpoints work from these alone.
///
/// A `Parameter` is a handle, as a tensor is. All handles to one tensor share its shape, box and placements.
class Parameter {
 public:
  /// A handle to `tensor`. Making a handle changes nothing for any other handle.
  explicit Parameter(at::Tensor tensor);

  /// A handle that calls the tensor `name`.
  // A template, since g++ 12 would otherwise also read a scalar's `Parameter({}, {.mean = 1, .std = 0})` as this call.
  Parameter(at::Tensor tensor, const std::convertible_to<std::string> auto& name) : Parameter(std::move(tensor)) {
    name_ = name;
  }

  /// A new parameter whose memory stays untouched until `initialize` or `assign` fills the box that this rank keeps.
  Parameter(at::IntArrayRef shape, const Init& init);

  /// The name that `set_name` has given the tensor, or else its name in the layer or module that listed this handle.
  const std::string& name() const;

  /// Gives the tensor one name in every module that holds it. A pipeline ties the tensor to the parameters of that name
  /// in its other stages.
  void set_name(std::string name) const;

  /// The shape of the whole parameter.
  at::IntArrayRef shape() const;

  /// The tensor that the module computes with.
  const at::Tensor& tensor() const { return tensor_; }

  /// The box that this rank keeps. An optimiser updates this tensor, and its `grad()` is the finished gradient. It is
  /// `tensor()` itself, except under `fully_shard` and `set_precision`.
  const at::Tensor& local() const;

  /// The global index of the first element of `local()`.
  at::IntArrayRef offsets() const;

  /// The view of this rank's box in a tensor of the whole `shape()`.
  at::Tensor box_in(const at::Tensor& whole) const;

  /// How the parameter is distributed over each axis that a transformation has added. A plain parameter has none.
  const std::vector<Placement>& placements() const;

  /// Whether this rank is the first in `world` to hold its box. A sum over `world` counts only the primary boxes.
  bool is_primary(const Group& world) const;

  /// False while a parameter that was made from an `Init` has not been filled.
  bool has_value() const;

  /// Fills the box with values that depend only on `seed`, the name and the global index. A parameter that was not
  /// made from an `Init` keeps the values that its module gave it.
  void initialize(uint64_t seed) const;

  /// Fills the box from the whole parameter, which may have any dtype. No element outside the box is read.
  void assign(const at::Tensor& whole) const;

  /// Calls `write` to fill the box.
  void fill(const std::function<void(const at::Tensor& box)>& write) const;

  /// The whole of a tensor that is laid out as `local()` is, such as `local()` itself, its gradient or an optimiser's
  /// moment. An undefined `box` stands for zeros. The call is collective over the sharded axes.
  at::Tensor gather(const at::Tensor& box) const;

  /// Whether both are handles to the same tensor. Their names and values are not compared.
  bool operator==(const Parameter& other) const { return tensor_.is_same(other.tensor_); }

 private:
  friend detail::ParameterState& detail::state_of(const Parameter& parameter);

  at::Tensor tensor_;
  std::string name_;
  detail::ParameterState* state_;  // Owned by the tensor.
};

/// A list of parameters: what braid's optimisers, clipping and checkpoints take.
using Parameters = std::vector<Parameter>;

/// The parameters of a module and its children, each once. They have their names in the module, after `prefix` and a
/// dot if there is a prefix.
Parameters parameters(const torch::nn::Module& module, const std::string& prefix = "");

/// Each parameter's `local()`, in the form that a `torch::optim` optimiser takes.
Tensors local_tensors(const Parameters& parameters);

/// The parameters that are not frozen.
Parameters trainable(Parameters parameters);

/// Calls `Parameter::initialize` on each parameter.
void initialize(const Parameters& parameters, uint64_t seed);

}  // namespace braid
