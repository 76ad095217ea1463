#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace braid {

/// The name under which the layers of braid's models read their samples' keys.
inline constexpr const char* kSampleKeys = "sample_keys";

/// A key for each of the samples `first` to `first + count - 1` of a run, counted over all of its ranks and steps.
at::Tensor sample_keys(uint64_t seed, int64_t first, int64_t count);

/// Dropout whose mask is a function of the module's `stream`, the sample's key and the element's position. So it is the
/// same in every layout and microbatch, and in a recomputation.
class DropoutImpl : public torch::nn::Module {
 public:
  /// Modules with different `stream`s, such as their names, draw independent masks.
  DropoutImpl(double probability, std::string_view stream);

  /// `input` is [samples, ...], and `keys` has an integer for each sample.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& keys) const;

  /// Whether `forward` drops anything, in the present mode.
  bool active() const { return is_training() && probability_ > 0; }

  /// For transformations: given an input that is part of a larger tensor, says where in that it begins.
  void set_locator(std::function<std::vector<int64_t>(const at::Tensor& input)> locator) {
    locator_ = std::move(locator);
  }

 private:
  double probability_;
  int64_t stream_;
  std::function<std::vector<int64_t>(const at::Tensor&)> locator_;
};
TORCH_MODULE(Dropout);

}  // namespace braid
