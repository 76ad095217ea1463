#pragma once

// The modules that the models are made of. Their parameters have no values at first. Not part of the public interface.

#include <braid/error.h>
#include <braid/nn/hooked.h>
#include <braid/nn/layer.h>
#include <braid/nn/vocabulary_shard.h>
#include <braid/ops/ops.h>

#include <optional>
#include <string>

namespace braid::detail {

/// A module that holds a weight, and perhaps a bias that starts at zero.
struct Weighted : torch::nn::Module {
  explicit Weighted(const Parameter& parameter, bool biased = false)
      : weight(register_parameter("weight", parameter.tensor())) {
    if (biased) bias = register_parameter("bias", Parameter({weight.size(0)}, Init()).tensor());
  }

  at::Tensor weight;
  at::Tensor bias;
};

struct Embedding : Weighted, VocabularyShard {
  explicit Embedding(const Parameter& parameter, std::optional<int64_t> padding = {})
      : Weighted(parameter), padding_row(padding) {}

  at::Tensor forward(const at::Tensor& tokens) const {
    const int64_t row = padding_row.value_or(-1) - (shard ? shard->first : 0);
    return ops::embedding(tokens, weight, row >= 0 && row < weight.size(0) ? std::optional(row) : std::nullopt);
  }

  std::optional<int64_t> padding_row;
};

struct Projection : Weighted {
  using Weighted::Weighted;
  Projection(int64_t in, int64_t out, const Init& init, bool biased = false)
      : Weighted(Parameter({out, in}, init), biased) {}

  at::Tensor forward(const at::Tensor& x) const { return ops::linear(x, weight, bias); }
};

struct Linear : HookedImpl<Projection> {
  using HookedImpl::HookedImpl;

  at::Tensor add_to(const at::Tensor& residual, const at::Tensor& x) {
    return has_hooks() ? residual + forward(x) : ops::linear(x, weight, bias, residual);
  }
};

/// What a transformer block's module has, and runs.
enum class BlockPart : uint8_t { Whole, Attention, Mlp };

/// A block that a pipeline may cut before `<name>.mlp`. `build` takes a BlockPart.
template <typename Build>
Layer block_layer(const std::string& name, int64_t attention_flops, int64_t mlp_flops, const Build& build) {
  const auto make = [&build](const std::string& own_name, BlockPart part, int64_t flops) {
    return Layer::deferred(own_name, std::bind_front(build, part)).set_cost(static_cast<double>(flops));
  };
  return make(name, BlockPart::Whole, attention_flops + mlp_flops)
      .set_parts({make(name, BlockPart::Attention, attention_flops), make(name + ".mlp", BlockPart::Mlp, mlp_flops)});
}

/// Gives the embedding and the head their weights, on demand. With a `tied_name`, they get the same one.
class VocabularyWeights {
 public:
  VocabularyWeights(int64_t vocabulary, int64_t dim, std::optional<std::string> tied_name)
      : shape_{vocabulary, dim}, tied_name_(std::move(tied_name)) {}

  Parameter get(const Init& init) {
    if (!tied_name_) return Parameter(shape_, init);
    if (!tied_) tied_.emplace(shape_, init).set_name(*tied_name_);
    return *tied_;
  }

 private:
  std::vector<int64_t> shape_;
  std::optional<std::string> tied_name_;
  std::optional<Parameter> tied_;
};

template <typename T>
void expect_positive(std::string_view model, std::string_view name, T value) {
  if (!(value > 0)) throw UsageError("{}'s {} must be positive, but is {}", model, name, value);
}

}  // namespace braid::detail
