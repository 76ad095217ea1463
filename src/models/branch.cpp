#include "models/branch.h"

#include "models/cost_terms.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace braid::detail::decoder {

std::string block_name(const DecoderConfig& config, int64_t index, BlockPart part) {
  return fmt::format("{}.{}{}", config.family.names.blocks, index, part == BlockPart::Mlp ? ".mlp" : "");
}

at::Tensor Branch::forward(const at::Tensor& x, const at::Tensor& residual, const SideInputs& side) const {
  if (!dropout_->active()) return project(hidden(x, side), output_, residual);
  const at::Tensor output = dropout_->forward(project(hidden(x, side), output_), side.sample_keys);
  return residual.defined() ? residual + output : output;
}

Linear* Branch::add_linear(std::string_view name, int64_t in, int64_t out, const Init& init, bool has_bias) {
  return register_module(std::string(name), std::make_shared<Linear>(in, out, init, has_bias)).get();
}

void Branch::set_output(Linear* projection, double dropout, std::string_view dropout_stream) {
  output_ = projection;
  dropout_ = register_module("dropout", Dropout(dropout, dropout_stream));
}

LayerCost Branch::input_cost(const DecoderConfig& config, double width, bool has_bias) {
  const auto dim = static_cast<double>(config.dim);
  return {.parameters = (width * dim) + (has_bias ? width : 0), .product_flops = 2 * width * dim};
}

LayerCost Branch::output_cost(const DecoderConfig& config, const CostSettings& settings, double width, bool has_bias) {
  const auto dim = static_cast<double>(config.dim);
  // Dropout keeps its input, and a mask of one byte for each element.
  const double per_element = 1 + (1 / static_cast<double>(settings.element_bytes));
  const double dropout = config.residual_dropout > 0 ? per_element * stream_share(config, settings) : 0;
  return {.parameters = (width * dim) + (has_bias ? dim : 0),
          .product_flops = 2 * width * dim,
          .kept = {dropout, dim, 0},
          .written = dim,
          .all_reduced = dim};
}

}  // namespace braid::detail::decoder
