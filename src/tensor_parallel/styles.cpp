#include <braid/error.h>
#include <braid/nn/dropout.h>
#include <braid/nn/vocabulary_shard.h>
#include <braid/ops/ops.h>
#include <braid/tensor_parallel/styles.h>

#include "nn/parameter_state.h"
#include "ops/dispatch.h"
#include "tensor_parallel/collectives.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/embedding.h>

#include <numeric>

namespace braid {
namespace {

using Inner = std::function<at::Tensor(const at::Tensor& input)>;

/// Puts a hook around the module's first input and first output. The other tensors pass through as they are.
void wrap_first(const StyleSite& site, std::function<at::Tensor(const Inner& inner, const at::Tensor& input)> hook) {
  site.wrap([hook = std::move(hook)](const Hookable::Forward& inner, Tensors tensors) {
    const auto on_first = [&](const at::Tensor& input) {
      tensors.at(0) = input;
      tensors = inner(std::move(tensors));
      return tensors.at(0);
    };
    const at::Tensor output = hook(on_first, at::Tensor(tensors.at(0)));
    tensors[0] = output;
    return tensors;
  });
}

// Styles know what to do with a matrix `weight` and a `bias`, and with nothing else. An adapter is cut with its weight.
Parameter matrix_of(const StyleSite& site, std::string_view style) {
  auto own = site.module.named_parameters();
  for (const char* name : {"lora_A.weight", "lora_B.weight"}) {
    if (own.contains(name)) own.erase(name);
  }
  const size_t expected = own.contains("bias") ? 2 : 1;
  if (own.contains("weight") && own["weight"].dim() != 2) {
    throw UsageError(
        "{} needs a matrix 'weight', but that of '{}' has {} dimensions; leave the module out of the plan, or write a "
        "style for it",
        style, site.name, own["weight"].dim());
  }
  if (!own.contains("weight") || own.size() != expected) {
    throw UsageError("{} needs a module with a matrix 'weight' and at most a 'bias', but '{}' has the parameters [{}]",
                     style, site.name, fmt::join(own.keys(), ", "));
  }
  return Parameter(own["weight"], detail::qualified_name(site.name, "weight"));
}

at::Tensor bias_of(const StyleSite& site) {
  const auto own = site.module.named_parameters();
  return own.contains("bias") ? own["bias"] : at::Tensor();
}

void redistribute_around(const StyleSite& site, std::pair<Distribution, Distribution> input,
                         std::pair<Distribution, Distribution> output) {
  wrap_first(site, [=, group = site.group](const Inner& inner, const at::Tensor& x) {
    return redistribute(inner(redistribute(x, input.first, input.second, group)), output.first, output.second, group);
  });
}

/// Cuts the weight by rows, and tells a module that wants to know which classes it keeps.
Range shard_vocabulary(const StyleSite& site, const Parameter& weight) {
  const Range own = site.shard(weight, 0, even_part);
  if (auto* const module = dynamic_cast<VocabularyShard*>(&site.module)) {
    module->shard = {own.start, weight.shape()[0], std::bind_front(detail::stack_over_ranks, site.group)};
  }
  return own;
}

}  // namespace

void Colwise::apply(const StyleSite& site) const {
  site.shard(matrix_of(site, "Colwise"), 0, partition);
  if (const at::Tensor bias = bias_of(site); bias.defined())
    site.shard(Parameter(bias, detail::qualified_name(site.name, "bias")), 0, partition);
  if (!gather_output) return;
  std::vector<int64_t> widths;
  for (int rank = 0; rank < site.group.size(); ++rank) {
    widths.push_back(partition(matrix_of(site, "Colwise").shape()[0], rank, site.group.size()).length);
  }
  wrap_first(site, [widths, group = site.group](const Inner& inner, const at::Tensor& x) {
    return detail::gather_shards(inner(x), -1, widths, group);
  });
}

void LossParallel::apply(const StyleSite& site) const {
  Colwise().apply(site);
  shard_vocabulary(site, matrix_of(site, "LossParallel"));
}

void Rowwise::apply(const StyleSite& site) const {
  const Parameter weight = matrix_of(site, "Rowwise");
  site.shard(weight, 1, partition);
  auto* const hookable = dynamic_cast<Hookable*>(&site.module);
  at::Tensor* const bias = hookable != nullptr ? hookable->bias_member() : nullptr;
  if (bias == nullptr && bias_of(site).defined()) {
    throw UsageError(
        "Rowwise must hold back the bias of '{}'; declare the module as braid::Hooked<...>, with a public "
        "member `bias` that may be undefined",
        site.name);
  }
  wrap_first(site, [weight, bias, output = output, name = site.name, group = site.group](const Inner& inner,
                                                                                         const at::Tensor& x) {
    if (x.size(-1) != weight.tensor().size(1)) {
      throw UsageError(
          "'{}' is Rowwise and has {} input features on rank {}, but got {}; make the modules before it "
          "Colwise, with the same partition",
          name, weight.tensor().size(1), group.rank(), x.size(-1));
    }
    if (bias == nullptr || !bias->defined()) return redistribute(inner(x), kPartial, output, group);
    const at::Tensor held_back = std::exchange(*bias, {});
    const auto put_back = c10::make_scope_exit([&] { *bias = held_back; });
    const at::Tensor product = inner(x);
    const at::Tensor addend =
        ops::add_bias(product.new_zeros({}).expand_as(product), held_back.to(product.scalar_type()));
    return redistribute(product, kPartial, output, group) + redistribute(addend, kReplicated, output, group);
  });
}

void VocabularyParallel::apply(const StyleSite& site) const {
  const Parameter weight = matrix_of(site, "VocabularyParallel");
  const int64_t vocabulary = weight.shape()[0];
  if (vocabulary < site.group.size()) {
    throw UsageError("'{}' has {} rows for {} ranks; leave it out of the plan", site.name, vocabulary,
                     site.group.size());
  }
  const Range own = shard_vocabulary(site, weight);
  const auto own_row = [own](std::optional<int64_t> row) {
    return row >= own.start && row < own.start + own.length ? std::optional(*row - own.start) : std::nullopt;
  };
  if (auto* stock = dynamic_cast<torch::nn::EmbeddingImpl*>(&site.module)) {
    if (stock->options.max_norm() || stock->options.scale_grad_by_freq()) {
      throw UsageError(
          "'{}' cannot be VocabularyParallel with max_norm or scale_grad_by_freq; leave it out of the plan", site.name);
    }
    stock->options.padding_idx(own_row(stock->options.padding_idx()));
  }
  wrap_first(site,
             [own, vocabulary, output = output, group = site.group](const Inner& inner, const at::Tensor& tokens) {
               const at::Tensor rows = ops::detail::checked_indices("token", tokens, vocabulary) - own.start;
               const at::Tensor elsewhere = (rows < 0) | (rows >= own.length);
               const at::Tensor term = inner(rows.masked_fill(elsewhere, 0)).masked_fill(elsewhere.unsqueeze(-1), 0);
               return redistribute(term, kPartial, output, group);
             });
}

void SequenceParallel::apply(const StyleSite& site) const {
  const Distribution shard = fixed_length ? sharded_sequence(dim) : sharded(dim);
  redistribute_around(site, {input_is_sharded ? shard : kReplicated, shard}, {shard, kReplicated});
}

// The module divides by the root mean square of this rank's features, and the hook corrects that divisor.
void ShardedRmsNorm::apply(const StyleSite& site) const {
  const auto parameters = site.module.named_parameters();
  if (parameters.size() != 1 || !parameters.contains("weight") || parameters["weight"].dim() != 1) {
    throw UsageError("ShardedRmsNorm needs a module whose only parameter is a vector 'weight', but '{}' has [{}]",
                     site.name, fmt::join(parameters.keys(), ", "));
  }
  if (!(eps > 0)) throw UsageError("ShardedRmsNorm needs the positive eps of '{}', but has {}", site.name, eps);
  const Parameter weight(parameters["weight"], detail::qualified_name(site.name, "weight"));
  const int64_t features = weight.shape()[0];
  const Range own = site.shard(weight, 0, partition);
  if (site.group.size() == 1) return;

  // Ranks may share a key head, whose squares count once.
  bool counts = true;
  for (int rank = 0; rank < site.group.rank(); ++rank) counts &= partition(features, rank, site.group.size()) != own;
  wrap_first(site, [=, eps = eps, group = site.group](const Inner& inner, const at::Tensor& x) {
    const at::Tensor squares = ops::detail::widen(x).square().sum(-1, /*keepdim=*/true);
    const at::Tensor own_mean = squares / std::max<int64_t>(own.length, 1);
    const at::Tensor whole_mean = redistribute(squares * (counts ? 1 : 0), kPartial, kReplicated, group) / features;
    return (inner(x) * ((own_mean + eps) / (whole_mean + eps)).sqrt()).to(x.scalar_type());
  });
}

void ShardedDropout::apply(const StyleSite& site) const {
  auto* const dropout = dynamic_cast<DropoutImpl*>(&site.module);
  if (dropout == nullptr) {
    throw UsageError("ShardedDropout needs a braid::Dropout, but '{}' is a {}", site.name, site.module.name());
  }
  dropout->set_locator([dim = dim, group = site.group](at::IntArrayRef shape) {
    const int64_t along = at::maybe_wrap_dim(dim, std::ssize(shape));
    const std::vector<int64_t> lengths = detail::exchange_lengths(shape[along], group);
    std::vector<int64_t> offsets(shape.size());
    offsets[along] = std::reduce(lengths.begin(), lengths.begin() + group.rank());
    return offsets;
  });
}

void RedistributeInput::apply(const StyleSite& site) const { redistribute_around(site, {from, to}, {}); }

void RedistributeOutput::apply(const StyleSite& site) const { redistribute_around(site, {}, {from, to}); }

}  // namespace braid
