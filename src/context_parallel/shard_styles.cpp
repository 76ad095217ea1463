// The styles that cut a sequence. From the cut on, `ForwardModes::sequence_split` tells attention, dropout and position
// embeddings which tokens this rank has. A shard does not show the whole length, so each layer hands that length to the
// next as the shape of an empty tensor, which a pipeline carries to the next stage like any other.

#include <braid/context_parallel/context_parallel.h>

#include "autograd/forward_context.h"
#include "context_parallel/own_queries.h"
#include "context_parallel/sequence.h"
#include "support/choices.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>

namespace braid {
namespace {

using detail::forward_modes;
using detail::SequenceSplit;

/// Cuts the tensors at one place of a model.
class SequenceCutter {
 public:
  SequenceCutter(const StyleSite& site, int64_t dim)
      : name_(fmt::format("'{}'", site.name)), group_(site.group), dim_(dim) {
    if (dim < 0) throw UsageError("the style of {} has the dim {}; count the dimension from the front", name_, dim);
  }

  at::Tensor operator()(const at::Tensor& whole) {
    detail::check_sequence_dim(name_, whole, dim_);
    auto& split = forward_modes().sequence_split;
    if (!split) split = std::make_shared<const SequenceSplit>(SequenceSplit{group_, whole.size(dim_), dim_});
    return split->own(whole, dim_);
  }

  /// Checks, in the first call, that the ranks have the same `input` to the module. Ranks that are given different
  /// samples, as data-parallel ones are, would attend to each other's with no other sign. Only tokens are compared,
  /// since features may differ by rounding or by dropout.
  void check_alike(const at::Tensor& input) {
    if (!input.defined() || !at::isIntegralType(input.scalar_type(), /*includeBool=*/true)) return;
    if (forward_modes().sequence_split || detail::tracing() || std::exchange(checked_, true)) return;
    const at::Tensor values = input.flatten().to(at::kCPU, at::kLong);
    const auto digest = (values * at::arange(1, values.numel() + 1)).sum().item<int64_t>();
    const auto digests = group_.all_gather_text(fmt::format("{} {}", values.numel(), digest));
    const auto other = std::ranges::mismatch(digests, digests | std::views::drop(1)).in2;
    if (other == digests.end()) return;
    throw UsageError(
        "{} got different tokens on the ranks 0 and {} of '{}'; give all ranks of a context-parallel group the same "
        "batch of whole sequences, which the plan cuts",
        name_, other - digests.begin(), group_.name());
  }

 private:
  std::string name_;
  Group group_;
  int64_t dim_;
  bool checked_ = false;
};

/// Takes the tensor that carries the length out of a layer's `inputs`, where it comes just before the named ones.
int64_t take_length(Tensors& inputs, size_t reads, const std::string& layer) {
  const auto carrier = inputs.size() > reads ? inputs.end() - static_cast<int64_t>(reads) - 1 : inputs.end();
  if (carrier == inputs.end() || !carrier->defined() || carrier->dim() != 2 || carrier->size(1) != 0) {
    throw UsageError(
        "layer '{}' is context-parallel; pass it all outputs of the layer before it, as braid::forward does", layer);
  }
  const int64_t length = carrier->size(0);
  inputs.erase(carrier);
  return length;
}

void put_length(Tensors& outputs, size_t named, int64_t length, at::Device device) {
  const auto place = outputs.end() - static_cast<int64_t>(std::min(named, outputs.size()));
  outputs.insert(place, at::empty({length, 0}, at::dtype(at::kLong).device(device)));
}

void carry_length(const Layers& layers, const Group& group, int64_t dim) {
  for (size_t i = 0; i < layers.size() && group.size() > 1; ++i) {
    Layer layer = layers[i];
    layer.wrap([group, dim, first = i == 0, last = i + 1 == layers.size(), name = layer.name(),
                reads = layer.reads().size(),
                named_outputs = layer.writes().size() + (layer.adds_loss() ? 1 : 0)](Layer::Forward inner) {
      return [=, inner = std::move(inner)](Tensors tensors) {
        auto& split = forward_modes().sequence_split;
        if (!first) {
          const int64_t length = take_length(tensors, reads, name);
          if (!split) split = std::make_shared<const SequenceSplit>(SequenceSplit{group, length, dim});
        }
        const detail::WatchingAttention watching;
        tensors = inner(std::move(tensors));
        if (!last && !split) throw UsageError("layer '{}' was to cut the sequence, but has not run that module", name);
        if (!last) put_length(tensors, named_outputs, split->length, tensors.at(0).device());
        return tensors;
      };
    });
  }
}

Tensors with_shard_of_input(const ShardNamedInput& style, const Group& group, int64_t from_end,
                            const Layer::Forward& inner, Tensors inputs) {
  at::Tensor& input = inputs.at(inputs.size() - from_end);
  if (!input.defined()) return inner(std::move(inputs));
  const int64_t length = std::exchange(input, shard_sequence(input, group, style.dim)).size(style.dim);
  Tensors outputs = inner(std::move(inputs));
  // The first layer of a stage learns the sequence's length only as it runs.
  if (const auto& split = forward_modes().sequence_split; split && split->length != length) {
    throw UsageError(
        "ShardNamedInput is to cut '{}' like the sequence of {} tokens, but it has {} in dimension {}; "
        "give it exactly one entry for each token",
        style.name, split->length, length, style.dim);
  }
  return outputs;
}

}  // namespace

void ShardSequenceInput::apply(const StyleSite& site) const {
  const auto cut = std::make_shared<SequenceCutter>(site, dim);
  if (site.group.size() == 1) return;
  site.wrap([cut, input = input, name = site.name](const Hookable::Forward& inner, Tensors inputs) {
    if (input >= inputs.size())
      throw UsageError("ShardSequenceInput is to cut input {} of '{}', which got {}", input, name, inputs.size());
    cut->check_alike(inputs[input]);
    if (inputs[input].defined()) inputs[input] = (*cut)(inputs[input]);
    return inner(std::move(inputs));
  });
}

void ShardSequenceInput::apply_onwards(const Layers& layers, const Group& group) const {
  carry_length(layers, group, dim);
}

void ShardSequenceOutput::apply(const StyleSite& site) const {
  const auto cut = std::make_shared<SequenceCutter>(site, dim);
  if (site.group.size() == 1) return;
  site.wrap([cut, output = output, name = site.name](const Hookable::Forward& inner, Tensors inputs) {
    if (!inputs.empty()) cut->check_alike(inputs[0]);
    Tensors outputs = inner(std::move(inputs));
    if (output >= outputs.size())
      throw UsageError("ShardSequenceOutput is to cut output {} of '{}', which returns {}", output, name,
                       outputs.size());
    outputs[output] = (*cut)(outputs[output]);
    return outputs;
  });
}

void ShardSequenceOutput::apply_onwards(const Layers& layers, const Group& group) const {
  carry_length(layers, group, dim);
}

void ShardNamedInput::apply_onwards(const Layers& layers, const Group& group) const {
  std::vector<std::string> read;
  for (Layer layer : layers) {
    std::ranges::copy(layer.reads(), std::back_inserter(read));
    const auto from_end = layer.reads().end() - std::ranges::find(layer.reads(), name);
    if (from_end == 0 || group.size() == 1) continue;
    layer.wrap([from_end, group, style = *this](Layer::Forward inner) {
      return std::bind_front(with_shard_of_input, style, group, from_end, std::move(inner));
    });
  }
  if (std::ranges::find(read, name) != read.end()) return;
  throw UsageError("ShardNamedInput is to cut '{}', which no layer reads from its place in the plan on; {}", name,
                   read.empty() ? "declare it with Layer::read" : detail::suggest(name, read));
}

}  // namespace braid
