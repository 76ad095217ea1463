#include <braid/error.h>
#include <braid/nn/dropout.h>

#include <braid/nn/vocabulary_shard.h>
#include "ops/dispatch.h"
#include "tensor_parallel/site.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/embedding.h>

#include <numeric>

namespace braid::detail {
namespace {

using Inner = Hookable::Forward;

// Styles know what to do with a matrix `weight` and a `bias`, and with nothing else.
Parameter matrix_of(const Site& site, std::string_view style) {
  const auto own = site.module.named_parameters();
  const size_t expected = own.contains("bias") ? 2 : 1;
  if (!own.contains("weight") || own["weight"].dim() != 2 || own.size() != expected) {
    throw UsageError("{} needs a module with a matrix 'weight' and at most a 'bias', but '{}' has the parameters [{}]",
                     style, site.name, fmt::join(own.keys(), ", "));
  }
  return Parameter(own["weight"]);
}

at::Tensor bias_of(const Site& site) {
  const auto own = site.module.named_parameters();
  return own.contains("bias") ? own["bias"] : at::Tensor();
}

void redistribute_around(const Site& site, std::pair<Distribution, Distribution> input,
                         std::pair<Distribution, Distribution> output) {
  site.wrap([=, group = site.group](const Inner& inner, const at::Tensor& x) {
    return redistribute(inner(redistribute(x, input.first, input.second, group)), output.first, output.second, group);
  });
}

void apply_to(const Colwise& style, const Site& site) {
  site.shard(matrix_of(site, "Colwise"), 0, style.partition);
  if (const at::Tensor bias = bias_of(site); bias.defined()) site.shard(Parameter(bias), 0, style.partition);
  if (style.gather_output) redistribute_around(site, {}, {sharded(-1), kReplicated});
}

void apply_to(const LossParallel& /*style*/, const Site& site) { apply_to(Colwise{}, site); }

void apply_to(const Rowwise& style, const Site& site) {
  const Parameter weight = matrix_of(site, "Rowwise");
  site.shard(weight, 1, style.partition);
  auto* const hookable = dynamic_cast<Hookable*>(&site.module);
  at::Tensor* const bias = hookable != nullptr ? hookable->bias_member() : nullptr;
  if (bias == nullptr && bias_of(site).defined()) {
    throw UsageError(
        "Rowwise must hold back the bias of '{}'; declare the module as braid::Hooked<...>, with a public "
        "member `bias` that may be undefined",
        site.name);
  }
  site.wrap([=, name = site.name, group = site.group](const Inner& inner, const at::Tensor& x) {
    if (x.size(-1) != weight.tensor().size(1)) {
      throw UsageError(
          "'{}' is Rowwise and has {} input features on rank {}, but got {}; make the modules before it "
          "Colwise, with the same partition",
          name, weight.tensor().size(1), group.rank(), x.size(-1));
    }
    if (bias == nullptr || !bias->defined()) return redistribute(inner(x), kPartial, style.output, group);
    const at::Tensor held_back = std::exchange(*bias, {});
    const auto put_back = c10::make_scope_exit([&] { *bias = held_back; });
    const at::Tensor product = inner(x);
    const at::Tensor addend = held_back.to(product.scalar_type()).expand_as(product);
    return redistribute(product, kPartial, style.output, group) +
           redistribute(addend, kReplicated, style.output, group);
  });
}

void apply_to(const VocabularyParallel& style, const Site& site) {
  const Parameter weight = matrix_of(site, "VocabularyParallel");
  const int64_t vocabulary = weight.shape()[0];
  if (vocabulary < site.group.size()) {
    throw UsageError("'{}' has {} rows for {} ranks; leave it out of the plan", site.name, vocabulary,
                     site.group.size());
  }
  const Range own = site.shard(weight, 0, even_part);
  const auto own_row = [own](std::optional<int64_t> row) {
    return row >= own.start && row < own.start + own.length ? std::optional(*row - own.start) : std::nullopt;
  };
  if (auto* padded = dynamic_cast<PaddingRow*>(&site.module)) padded->padding_row = own_row(padded->padding_row);
  if (auto* stock = dynamic_cast<torch::nn::EmbeddingImpl*>(&site.module)) {
    if (stock->options.max_norm() || stock->options.scale_grad_by_freq()) {
      throw UsageError(
          "'{}' cannot be VocabularyParallel with max_norm or scale_grad_by_freq; leave it out of the plan", site.name);
    }
    stock->options.padding_idx(own_row(stock->options.padding_idx()));
  }
  site.wrap([=, group = site.group](const Inner& inner, const at::Tensor& tokens) {
    const at::Tensor rows = ops::detail::checked_indices("token", tokens, vocabulary) - own.start;
    const at::Tensor elsewhere = (rows < 0) | (rows >= own.length);
    const at::Tensor term = inner(rows.masked_fill(elsewhere, 0)).masked_fill(elsewhere.unsqueeze(-1), 0);
    return redistribute(term, kPartial, style.output, group);
  });
}

void apply_to(const SequenceParallel& style, const Site& site) {
  const Distribution shard = sharded(style.dim);
  redistribute_around(site, {style.input_is_sharded ? shard : kReplicated, shard}, {shard, kReplicated});
}

void apply_to(const ShardedDropout& style, const Site& site) {
  auto* const dropout = dynamic_cast<DropoutImpl*>(&site.module);
  if (dropout == nullptr) {
    throw UsageError("ShardedDropout needs a braid::Dropout, but '{}' is a {}", site.name, site.module.name());
  }
  dropout->set_locator([dim = style.dim, group = site.group](const at::Tensor& shard) {
    const std::vector<int64_t> lengths = all_lengths(shard.size(dim), group);
    std::vector<int64_t> offsets(shard.dim());
    offsets[at::maybe_wrap_dim(dim, shard.dim())] = std::reduce(lengths.begin(), lengths.begin() + group.rank());
    return offsets;
  });
}

void apply_to(const RedistributeInput& style, const Site& site) {
  redistribute_around(site, {style.from, style.to}, {});
}

void apply_to(const RedistributeOutput& style, const Site& site) {
  redistribute_around(site, {}, {style.from, style.to});
}

}  // namespace

void apply_style(const Style& style, const Site& site) {
  std::visit([&site](const auto& chosen) { apply_to(chosen, site); }, style);
}

}  // namespace braid::detail
