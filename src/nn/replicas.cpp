#include "nn/replicas.h"

#include <braid/comm/control.h>
#include <braid/error.h>

#include "nn/parameter_state.h"
#include "torch_internals/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <sstream>
#include <unordered_set>

namespace braid::detail {
namespace {

void collect_buffers(const torch::nn::Module& module, const std::string& prefix, std::unordered_set<TensorId>& seen,
                     NamedTensors& buffers) {
  for (const auto& item : module.named_buffers()) {
    if (!seen.insert(id_of(item.value())).second) continue;
    buffers.emplace(qualified_name(prefix, item.key()), item.value());
  }
}

// One line for each tensor, worded for the error message.
std::string describe_state(const Parameters& parameters, const NamedTensors& buffers) {
  std::string text;
  const auto describe = [&text](std::string_view kind, const std::string& name, const at::Tensor& tensor) {
    fmt::format_to(std::back_inserter(text), "{} '{}' ({} {}{})\n", kind, name, c10::toString(tensor.scalar_type()),
                   tensor.sizes().vec(),
                   tensor.is_contiguous() ? "" : fmt::format(", strides {}", tensor.strides().vec()));
  };
  for (const Parameter& parameter : parameters) {
    const auto kind = fmt::format("{}{}parameter", parameter.has_value() ? "" : "unfilled ",
                                  parameter.tensor().requires_grad() ? "" : "frozen ");
    describe(kind, parameter.name(), parameter.tensor());
  }
  for (const auto& [name, buffer] : buffers) describe("buffer", name, buffer);
  return text;
}

void refuse_mismatch(const std::string& of_rank_zero, const std::string& own, const Group& group) {
  if (own == of_rank_zero) return;

  const auto next_line = [](std::istringstream& lines) {
    std::string line;
    return std::getline(lines, line) ? line : "nothing more";
  };
  std::istringstream first(of_rank_zero);
  std::istringstream other(own);
  std::string expected;
  std::string found;
  while (expected == found && (first || other)) {
    expected = next_line(first);
    found = next_line(other);
  }
  throw UsageError("the models on '{}' differ: rank {} has {} where rank 0 has {}; build the same model on every rank",
                   group.name(), group.rank(), found, expected);
}

// An alias from `variable_data` has a version counter of its own.
Tensors aliases_of(const NamedTensors& buffers) {
  Tensors aliases;
  for (const auto& [name, buffer] : buffers) aliases.push_back(buffer.variable_data());
  return aliases;
}

}  // namespace

NamedTensors named_buffers(const torch::nn::Module& module, const std::string& prefix) {
  NamedTensors buffers;
  std::unordered_set<TensorId> seen;
  collect_buffers(module, prefix, seen, buffers);
  return buffers;
}

NamedTensors named_buffers(const Layers& layers) {
  NamedTensors buffers;
  std::unordered_set<TensorId> seen;
  for (const Layer& layer : layers) collect_buffers(layer.module(), layer.prefix(), seen, buffers);
  return buffers;
}

void replicate(const Parameters& parameters, const NamedTensors& buffers, const Group& group) {
  const std::string own = describe_state(parameters, buffers);
  const std::string of_rank_zero = broadcast_text(group, own);
  run_on_all_ranks(group, [&] { refuse_mismatch(of_rank_zero, own, group); });

  Tensors state = aliases_of(buffers);
  for (const Parameter& parameter : parameters) {
    // A pipeline fetches a hidden parameter from a rank whose replicas agree.
    const bool is_hidden = state_of(parameter).residence == Residence::Elsewhere;
    if (parameter.has_value() && !is_hidden) state.push_back(parameter.local().variable_data());
  }
  if (!state.empty()) group.broadcast(state, 0).wait();
}

void broadcast_buffers(const NamedTensors& buffers, const Group& group, int root) {
  if (!buffers.empty()) group.broadcast(aliases_of(buffers), root).wait();
}

}  // namespace braid::detail
