#include "optim/offload.h"

#include <braid/nn/device.h>

#include <ATen/ATen.h>

namespace braid::detail {
namespace {

using Updates = std::vector<ops::AdamWUpdate>;

/// Cuts large tensors and joins small ones, into lists of at most `piece` elements on one GPU. A tensor that is not
/// contiguous stays whole.
std::vector<Updates> cut_into_pieces(std::span<const ops::AdamWUpdate> updates, int64_t piece) {
  std::vector<Updates> pieces;
  int64_t filled = 0;
  const auto add = [&](const ops::AdamWUpdate& part) {
    if (pieces.empty() || filled + part.param.numel() > piece ||
        pieces.back()[0].param.device() != part.param.device()) {
      pieces.emplace_back();
      filled = 0;
    }
    pieces.back().push_back(part);
    filled += part.param.numel();
  };
  for (const auto& [param, sparse_or_dense, exp_avg, exp_avg_sq, step] : updates) {
    const at::Tensor grad = sparse_or_dense.to_dense();
    if (!param.is_contiguous() || !exp_avg.is_contiguous() || !exp_avg_sq.is_contiguous()) {
      add({param, grad, exp_avg, exp_avg_sq, step});
      continue;
    }
    const std::array flat{param.detach().view(-1), grad.reshape(-1), exp_avg.view(-1), exp_avg_sq.view(-1)};
    for (int64_t first = 0; first < param.numel(); first += piece) {
      const auto part = [&](size_t index) { return flat[index].slice(0, first, first + piece); };
      add({part(0), part(1), part(2), part(3), step});
    }
  }
  return pieces;
}

/// A piece on its way to the host.
struct Download {
  explicit Download(const Updates& piece) {
    for (const ops::AdamWUpdate& update : piece) tensors.insert(tensors.end(), {update.param, update.grad});
    done = copy_async(tensors, at::kCPU);
  }

  Tensors tensors;  ///< Each weight, and then its gradient.
  Future done;
};

}  // namespace

void adamw_on_host(std::span<const ops::AdamWUpdate> updates, int64_t piece) {
  const at::NoGradGuard no_grad;
  const std::vector<Updates> pieces = cut_into_pieces(updates, piece);
  if (pieces.empty()) return;
  Download next(pieces.front());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Download present = next;
    if (i + 1 < pieces.size()) next = Download(pieces[i + 1]);
    present.done.wait();
    Updates on_host = pieces[i];
    for (size_t j = 0; j < on_host.size(); ++j) {
      on_host[j].param = present.tensors[2 * j];
      on_host[j].grad = present.tensors[(2 * j) + 1];
    }
    ops::adamw(on_host);
    for (size_t j = 0; j < on_host.size(); ++j) pieces[i][j].param.copy_(on_host[j].param, /*non_blocking=*/true);
  }
}

}  // namespace braid::detail
