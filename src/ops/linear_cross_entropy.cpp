// A language model's head and its loss as one operator, which never holds all the logits.
//
// With X [tokens, dim] the input and W [classes, dim] the weight, the tokens are cut into chunks. For a chunk X_c, the
// forward pass computes the logits X_c W', takes their loss, and overwrites them with the gradient G_c of that loss.
// The operator's gradients are g G W for X and g G' X for W, where the scalar g is the gradient of the result. Only g
// is unknown until backward, so the forward pass *folds* each chunk into G_c W and the float32 sum of G_c' X_c, and
// drops G_c.
//
// The last chunk is not folded: the node keeps its G_c, and backward multiplies as a linear layer's does. A problem of
// one chunk therefore needs no second gradient of the weight, and a split backward still defers the weight's work.
//
// The CPU first drops the tokens whose target is ignored. A GPU keeps them, since the host would wait for their number.

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "autograd/opaque.h"
#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/loss_chunks.h"
#include "ops/loss_terms.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

namespace braid::ops {
namespace detail {
namespace {

/// Collective. Turns the softmax statistics of this rank's classes into those of the whole vocabulary.
at::Tensor combine_statistics(const at::Tensor& own, const ClassShard& shard) {
  const auto all = shard.all_gather(own.t().contiguous());
  const auto max = all.select(1, 0).amax(0);
  const auto terms = at::stack({(all.select(1, 0) - max).exp_() * all.select(1, 1), all.select(1, 2)}, 1);
  // In rank order, because the order within ATen's `sum` depends on the number of threads.
  const auto total = terms[0];
  for (int64_t rank = 1; rank < terms.size(0); ++rank) total.add_(terms[rank]);
  return at::stack({max, total[0], total[1]}, 1);
}

/// The `factors` of `Kernels::softmax_backward`. The gradient of z lse^2 is 2 z lse times the softmax.
at::Tensor softmax_factors(const at::Tensor& targets, const at::Tensor& statistics, double z_loss) {
  const auto factors = loss_factors(targets);
  if (z_loss == 0) return factors;
  // In float64, where the last bit of ATen's logarithm, which depends on a token's place in its chunk, is lost.
  const auto logsumexp = (statistics.select(1, 1).to(at::kDouble).log() + statistics.select(1, 0)).to(at::kFloat);
  factors.select(1, 0).mul_((logsumexp * (2 * z_loss)) + 1);
  return factors;
}

/// `Kernels::multiply`, also for a rank that holds no class.
void multiply_classes(const Kernels& kernels, const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                      const at::Tensor& addend = {}) {
  if (left.numel() > 0 && right.numel() > 0) return kernels.multiply(output, left, right, addend);
  output.zero_();
}

// What the node saves. The folded gradients are undefined if there is one chunk, or if nothing needs them.
enum HeadSaved : uint8_t { HeadInput, HeadWeight, LastChunk, FoldedInputGradient, FoldedWeightGradient };

Gradients head_backward(const Kernels& kernels, Backward& node, const at::Tensor& grad) {
  const auto input = node.saved(HeadInput);
  const auto rows = as_matrix(input);
  const auto last = node.saved(LastChunk);
  const int64_t folded_rows = rows.size(0) - last.size(0);
  Gradients grads(2);
  if (node.needs(0)) {
    const auto total = last.new_empty(rows.sizes());
    if (folded_rows > 0) total.narrow(0, 0, folded_rows).copy_(node.saved(FoldedInputGradient));
    multiply_classes(kernels, total.slice(0, folded_rows), last, node.saved(HeadWeight).contiguous());
    grads[0] = total.mul_(grad).view(input.sizes());
  }
  if (!node.needs(1)) return grads;

  const std::array shape{last.size(1), rows.size(1)};
  const auto scaled_rows = (rows.slice(0, folded_rows) * grad).contiguous();
  const auto add = [&](const at::Tensor& total, at::ScalarType dtype) {
    if (folded_rows == 0) {
      const at::Tensor sum = total.defined() ? total : input.new_empty(shape, dtype);
      multiply_classes(kernels, sum, last.t(), scaled_rows, total);
      return sum;
    }
    const auto folded = node.saved(FoldedWeightGradient);
    const bool is_total_wide = total.defined() && dtype == at::kFloat;
    const at::Tensor sum = is_total_wide                             ? total.addcmul_(folded, grad)
                           : braid::detail::backward_retains_graph() ? folded * grad
                                                                     : folded.mul_(grad);
    multiply_classes(kernels, sum, last.t(), scaled_rows, sum);
    return total.defined() && !is_total_wide ? total.add_(sum) : sum.to(dtype);
  };
  grads[1] = node.weight_gradient(1, shape, input.scalar_type(), add);
  return grads;
}

at::Tensor chunked_loss(const Kernels& kernels, const at::Tensor& input, const at::Tensor& weight,
                        const at::Tensor& targets, const std::optional<ClassShard>& shard, double soft_cap,
                        double z_loss) {
  Recording recording("LinearCrossEntropyBackward", {input, weight});
  const int64_t tokens = targets.size(0);
  const int64_t classes = weight.size(0);
  const int64_t length =
      loss_chunk_tokens(tokens, shard ? shard->classes : classes, weight.size(1), /*on_gpu=*/!input.is_cpu(),
                        /*trains_weight=*/recording.records() && weight.requires_grad());
  const int64_t folded_rows = (tokens - 1) / length * length;
  const auto rows = as_matrix(input).contiguous();
  const auto matrix = weight.contiguous();
  const auto columns = shard ? own_targets(targets, *shard, classes) : targets;

  const bool folds = recording.records() && folded_rows > 0;
  const auto of_input = folds && input.requires_grad() ? rows.new_empty({folded_rows, rows.size(1)}) : at::Tensor();
  const auto of_weight = folds && weight.requires_grad() ? rows.new_empty(weight.sizes(), at::kFloat) : at::Tensor();
  const auto statistics = rows.new_zeros({tokens, 3}, at::kFloat);
  const auto buffer = rows.new_empty({length, classes});
  at::Tensor logits;
  for (int64_t first = 0; first < tokens; first += length) {
    const auto chunk = [&](const at::Tensor& all) { return all.slice(0, first, first + length); };
    logits = buffer.slice(0, 0, tokens - first);
    multiply_classes(kernels, logits, chunk(rows), matrix.t());
    const auto own = chunk(statistics);
    // A shard's gradient needs the statistics of all ranks, and z-loss needs them before the gradient.
    const bool in_one_pass = !shard && z_loss == 0;
    if (classes > 0)
      logits = kernels.loss_chunk(logits, chunk(columns), soft_cap, own, recording.records() && in_one_pass);
    if (classes == 0) own.select(1, 0).fill_(-INFINITY);
    if (shard) own.copy_(combine_statistics(own, *shard));
    if (!recording.records()) continue;

    if (!in_one_pass && classes > 0) {
      logits =
          kernels.softmax_backward(logits, chunk(columns), own, softmax_factors(chunk(targets), own, z_loss), soft_cap,
                                   /*may_overwrite=*/true);
    }
    if (first == folded_rows) break;
    if (of_input.defined()) multiply_classes(kernels, chunk(of_input), logits, matrix);
    if (of_weight.defined())
      multiply_classes(kernels, of_weight, logits.t(), chunk(rows), first == 0 ? at::Tensor() : of_weight);
  }
  return recording.finish(
      kernels.sum_losses(statistics, targets), {input, weight, logits, of_input, of_weight},
      [&kernels](Backward& node, const at::Tensor& grad) { return head_backward(kernels, node, grad); });
}

/// The rows of `input` and the `targets` that count for the loss. If none does, the first row stays, so that backward
/// and the ranks' collectives run as usual.
std::pair<at::Tensor, at::Tensor> counted_rows(const at::Tensor& input, const at::Tensor& targets) {
  if (!targets.is_cpu()) return {input, targets};
  at::Tensor counted = targets.ne(kIgnoreIndex).nonzero().flatten();
  if (counted.size(0) == targets.size(0)) return {input, targets};
  if (counted.size(0) == 0) counted = counted.new_zeros({1});
  return {as_matrix(input).index_select(0, counted), targets.index_select(0, counted)};
}

at::Tensor head_loss(at::Tensor input, at::Tensor weight, const at::Tensor& targets,
                     const std::optional<ClassShard>& shard, double soft_cap, double z_loss) {
  expect_layout("linear_cross_entropy's input", input, input.dim() >= 1, "[..., dim]");
  expect_layout("linear_cross_entropy's weight", weight, weight.dim() == 2, "[classes, dim]");
  expect_shape("linear_cross_entropy's weight", weight, {weight.size(0), input.size(-1)});
  expect_shape("the targets", targets, input.sizes().slice(0, input.dim() - 1));
  if (shard && (shard->first < 0 || shard->classes < 1 || shard->first + weight.size(0) > shard->classes)) {
    throw UsageError("the shard's {} classes, from class {} on, must lie within its vocabulary of {}", weight.size(0),
                     shard->first, shard->classes);
  }
  if (shard && !shard->all_gather) throw UsageError("linear_cross_entropy's shard has no all_gather function; set one");
  if (!(soft_cap >= 0 && std::isfinite(soft_cap)))
    throw UsageError("linear_cross_entropy's soft_cap must be positive and finite, or 0 for none, but is {}", soft_cap);
  if (!(z_loss >= 0 && std::isfinite(z_loss)))
    throw UsageError("linear_cross_entropy's z_loss must be positive and finite, or 0 for none, but is {}", z_loss);
  const auto indices =
      checked_indices("target", targets, shard ? shard->classes : weight.size(0), kIgnoreIndex).flatten();

  input = autocast(input);
  weight = autocast(weight);
  const braid::detail::NoAutocastGuard no_autocast;
  // A rank without classes must run the same collectives as the others.
  const Kernels* kernels = kernels_for({input, shard && weight.size(0) == 0 ? at::Tensor() : weight});
  if (kernels != nullptr && indices.device() == input.device()) {
    const auto [rows, counted] = counted_rows(input, indices);
    return chunked_loss(*kernels, rows, weight, counted, shard, soft_cap, z_loss);
  }
  const auto logits = plain::soft_cap(at::linear(as_matrix(input), weight), soft_cap);
  if (!shard && z_loss == 0) return plain::cross_entropy(logits, indices);
  return cross_entropy_by_terms(logits, indices, shard, z_loss, plain::softmax_terms);
}

at::Tensor linear_cross_entropy_op(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& targets,
                                   double soft_cap, double z_loss) {
  return head_loss(input, weight, targets, {}, soft_cap, z_loss);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def(
      "linear_cross_entropy(Tensor input, Tensor weight, Tensor targets, float soft_cap, float z_loss) -> Tensor",
      linear_cross_entropy_op);
}

}  // namespace
}  // namespace detail

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& targets,
                                const std::optional<ClassShard>& shard, double soft_cap, double z_loss) {
  if (shard) {
    const auto loss = [shard, soft_cap, z_loss](const Tensors& x) {
      return Tensors{detail::head_loss(x[0], x[1], x[2], shard, soft_cap, z_loss)};
    };
    return braid::detail::call_opaque("sharded linear_cross_entropy", loss, {input, weight, targets})[0];
  }
  return detail::dispatch<detail::linear_cross_entropy_op>("braid::linear_cross_entropy", input, weight, targets,
                                                           soft_cap, z_loss);
}

}  // namespace braid::ops
