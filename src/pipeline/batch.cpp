#include <braid/pipeline/batch.h>

#include <ATen/ATen.h>

namespace braid {
namespace {

// Calls `visit(what, tensor, dim)` for each tensor of the batch that is cut, and not replicated.
template <typename AnyBatch, typename Visit>
void for_each_cut(AnyBatch& batch, const BatchSplit& how, const Visit& visit) {
  const auto consider = [&](const std::string& what, auto& tensor, const SplitDim* asked) {
    if (!tensor.defined() || (asked == nullptr ? tensor.dim() == 0 : *asked == kReplicate)) return;
    const int64_t dim = asked == nullptr ? 0 : asked->value_or(0);
    if (dim < -tensor.dim() || dim >= tensor.dim()) {
      throw UsageError("{} has {} dimensions, and cannot be cut along dimension {}", what, tensor.dim(), dim);
    }
    visit(what, tensor, dim);
  };
  const auto positional = [&](std::string_view kind, auto& tensors, const std::vector<SplitDim>& dims) {
    if (!tensors.empty() && dims.size() > tensors.size()) {
      throw UsageError("the batch has {} {}s, but split dimensions for {}", tensors.size(), kind, dims.size());
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      consider(fmt::format("{} {}", kind, i), tensors[i], i < dims.size() ? &dims[i] : nullptr);
    }
  };
  positional("input", batch.inputs, how.inputs);
  positional("target", batch.targets, how.targets);
  for (auto& [name, tensor] : batch.named) {
    const auto asked = how.named.find(name);
    consider(fmt::format("input '{}'", name), tensor, asked == how.named.end() ? nullptr : &asked->second);
  }
}

}  // namespace

int64_t detail::samples(const Batch& batch, const BatchSplit& how) {
  int64_t samples = 0;
  for_each_cut(batch, how, [&](const std::string& /*what*/, const at::Tensor& tensor, int64_t dim) {
    if (samples == 0) samples = tensor.size(dim);
  });
  return samples;
}

std::vector<Batch> split_batch(const Batch& batch, int count, const BatchSplit& how) {
  if (count < 1) throw UsageError("cannot cut a batch into {} microbatches; there must be 1 or more", count);
  const int64_t samples = detail::samples(batch, how);
  for_each_cut(batch, how, [&](const std::string& what, const at::Tensor& tensor, int64_t dim) {
    if (tensor.size(dim) != samples) {
      throw UsageError(
          "{} has {} samples along dimension {}, but the batch has {}; give it another split dimension, "
          "or kReplicate",
          what, tensor.size(dim), dim, samples);
    }
    if (samples < count) {
      throw UsageError("cannot cut {} samples into {} microbatches; use fewer microbatches or a larger batch", samples,
                       count);
    }
  });

  std::vector<Batch> microbatches(count, batch);
  for (int64_t i = 0, start = 0; i < count; ++i) {
    const int64_t length = (samples / count) + (i < samples % count ? 1 : 0);
    for_each_cut(microbatches[i], how, [&](const std::string& /*what*/, at::Tensor& tensor, int64_t dim) {
      tensor = tensor.narrow(dim, start, length);
    });
    start += length;
  }
  return microbatches;
}

Merge concatenate(int64_t dim) {
  return [dim](const Tensors& microbatches) { return at::cat(microbatches, dim); };
}

Tensors merge_outputs(const std::vector<Tensors>& microbatches, const std::vector<Merge>& how) {
  if (microbatches.empty()) return {};
  const size_t count = microbatches[0].size();
  if (how.size() > count) throw UsageError("there are {} outputs, but ways to merge {}", count, how.size());

  std::vector<Tensors> parts(count);
  for (size_t m = 0; m < microbatches.size(); ++m) {
    if (microbatches[m].size() != count) {
      throw UsageError("cannot merge outputs: microbatch 0 has {}, and microbatch {} has {}", count, m,
                       microbatches[m].size());
    }
    for (size_t i = 0; i < count; ++i) parts[i].push_back(microbatches[m][i]);
  }
  Tensors merged(count);
  for (size_t i = 0; i < count; ++i) {
    if (i < how.size() && how[i]) {
      merged[i] = how[i](parts[i]);
    } else if (parts[i][0].defined()) {
      merged[i] = parts[i][0].dim() == 0 ? at::stack(parts[i]) : at::cat(parts[i]);
    }
  }
  return merged;
}

}  // namespace braid
