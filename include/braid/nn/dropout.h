#pragma once

/// \file
/// Dropout whose masks do not depend on how the batch is divided among ranks.

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace braid {

/// The named input from which the layers of braid's models read their samples' keys.
inline constexpr const char* kSampleKeys = "sample_keys";

/// A key for each of the samples `first` to `first + count - 1` of a run. Samples are counted over all ranks and steps.
at::Tensor sample_keys(uint64_t seed, int64_t first, int64_t count);

/// Dropout whose mask is a function of the module's `stream`, the sample's key and the element's position. The mask is
/// therefore the same in every layout and microbatch, and in a recomputation.
class DropoutImpl : public torch::nn::Module {
 public:
  /// Given the shape of a part of a larger tensor, returns the index at which that part begins.
  using Locator = std::function<std::vector<int64_t>(at::IntArrayRef shape)>;

  /// Modules with different `stream`s, such as their names, draw independent masks.
  DropoutImpl(double probability, std::string_view stream);

  /// `input` is [samples, ...], and `keys` has an integer for each sample.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& keys) const;

  /// Which elements of an input of `shape` the module keeps in training, as booleans on the device of `keys`. Under
  /// context parallelism, an input of three or more dimensions, with this rank's tokens in the dimension that was cut,
  /// gets its part of the whole sequence's mask.
  at::Tensor mask(at::IntArrayRef shape, const at::Tensor& keys) const;

  /// The part of a larger input's mask that has `shape`, and begins at the index `start`.
  at::Tensor mask(at::IntArrayRef shape, const at::Tensor& keys, at::IntArrayRef start) const;

  /// The probability with which an element is set to zero.
  double probability() const { return probability_; }

  /// Whether `forward` drops anything in the module's present mode.
  bool active() const { return is_training() && probability_ > 0; }

  /// Tells the module that its inputs are shards, so that it draws their part of the whole tensor's mask.
  void set_locator(Locator locator) { locator_ = std::move(locator); }

 private:
  std::vector<int64_t> locate(at::IntArrayRef shape, const at::Tensor& keys) const;
  at::Tensor draw(at::IntArrayRef shape, const at::Tensor& keys, at::IntArrayRef offsets) const;

  double probability_;
  int64_t stream_;
  Locator locator_;
};
/// The holder of a `DropoutImpl`, which is constructed and called as `torch::nn::Dropout` is.
TORCH_MODULE(Dropout);

}  // namespace braid
