#include "comm/arguments.h"

#include <braid/error.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace braid::detail {
namespace {

/// Checks that each of `wholes` has a part, of its dtype and on its device.
void check_pairs(Operation operation, at::TensorList wholes, at::TensorList parts) {
  const auto name = to_string(operation);
  if (wholes.size() != parts.size()) {
    throw UsageError("{}: got {} whole tensors for {} parts, but needs one for each", name, wholes.size(),
                     parts.size());
  }
  check_dense(operation, wholes);
  check_dense(operation, parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool casts =
        operation == Operation::AllGather && wholes[i].is_floating_point() && parts[i].is_floating_point();
    if (wholes[i].scalar_type() != parts[i].scalar_type() && !casts) {
      throw UsageError("{}: whole tensor {} is {}, but its part is {}", name, i, c10::toString(wholes[i].scalar_type()),
                       c10::toString(parts[i].scalar_type()));
    }
    if (wholes[i].device() != parts[i].device()) {
      throw UsageError("{}: whole tensor {} is on {}, but its part is on {}", name, i, wholes[i].device().str(),
                       parts[i].device().str());
    }
  }
}

}  // namespace

void check_dense(Operation operation, at::TensorList tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) throw UsageError("{}: tensor {} is undefined", to_string(operation), i);
    if (tensors[i].layout() != at::kStrided) {
      throw UsageError("{}: tensor {} is sparse, but must be dense", to_string(operation), i);
    }
  }
}

void check_reducible(Operation operation, at::TensorList tensors, Reduce reduce) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto type = tensors[i].scalar_type();
    if (type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16) continue;
    if (reduce == Reduce::Mean || (type != at::kInt && type != at::kLong && type != at::kByte)) {
      throw UsageError("{}: cannot take the {} of tensor {}, which is {}. Convert it to Float, Double, Half{}",
                       to_string(operation), to_string(reduce), i, c10::toString(type),
                       reduce == Reduce::Mean ? " or BFloat16" : ", BFloat16, Int, Long or Byte");
    }
  }
}

void check_parts(Operation operation, at::TensorList wholes, at::TensorList parts, int ranks) {
  check_pairs(operation, wholes, parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (wholes[i].numel() != ranks * parts[i].numel()) {
      throw UsageError("{}: whole tensor {} has {} elements, but must have {} ranks x {} = {}", to_string(operation), i,
                       wholes[i].numel(), ranks, parts[i].numel(), ranks * parts[i].numel());
    }
  }
}

std::vector<int64_t> bytes_by_rank(const char* role, const at::Tensor& tensor, at::IntArrayRef splits, int ranks) {
  if (tensor.dim() == 0) throw UsageError("all_to_all: the {} is a scalar, but needs rows to split", role);
  const int64_t rows = tensor.size(0);
  std::vector<int64_t> parts = splits.empty() ? std::vector<int64_t>(ranks, rows / ranks) : splits.vec();
  if (std::ssize(parts) != ranks || *std::ranges::min_element(parts) < 0 ||
      std::accumulate(parts.begin(), parts.end(), int64_t{0}) != rows) {
    throw UsageError("all_to_all: the {} has {} rows, which [{}] does not split among {} ranks", role, rows,
                     fmt::join(parts, ", "), ranks);
  }
  for (int64_t& part : parts) part *= static_cast<int64_t>(tensor.nbytes()) / std::max<int64_t>(rows, 1);
  return parts;
}

void check_has_rows(at::TensorList inputs) {
  check_dense(Operation::AllGatherUneven, inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].dim() > 0) continue;
    throw UsageError("all_gather_uneven: input {} is a scalar, but needs rows; give it the shape [1]", i);
  }
}

void check_rows(at::TensorList outputs, at::TensorList inputs, at::IntArrayRef rows, int rank, int ranks) {
  check_pairs(Operation::AllGatherUneven, outputs, inputs);
  check_has_rows(inputs);
  if (std::ssize(rows) != ranks || std::ranges::min(rows) < 0) {
    throw UsageError("all_gather_uneven: rows is [{}], but must have a count, 0 or more, for each of the {} ranks",
                     fmt::join(rows, ", "), ranks);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::vector<int64_t> shape = inputs[i].sizes().vec();
    if (shape[0] != rows[rank]) {
      throw UsageError("all_gather_uneven: input {} has {} rows, but rows gives rank {} {}", i, shape[0], rank,
                       rows[rank]);
    }
    shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
    if (outputs[i].sizes() != shape) {
      throw UsageError("all_gather_uneven: output {} has the shape [{}], but must have [{}]", i,
                       fmt::join(outputs[i].sizes(), ", "), fmt::join(shape, ", "));
    }
  }
}

}  // namespace braid::detail
