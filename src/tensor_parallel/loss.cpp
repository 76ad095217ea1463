#include <braid/ops/ops.h>
#include <braid/tensor_parallel/loss.h>

#include "ops/dispatch.h"
#include "tensor_parallel/collectives.h"

#include <ATen/ATen.h>

#include <numeric>

namespace braid {

at::Tensor parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, const Group& group) {
  if (group.size() == 1) return ops::cross_entropy(logits, targets);
  const std::vector<int64_t> classes = detail::exchange_lengths(logits.size(-1), group);
  const at::Tensor indices =
      ops::detail::checked_indices("target", targets, std::reduce(classes.begin(), classes.end()), ops::kIgnoreIndex);
  const at::Tensor own = indices - std::reduce(classes.begin(), classes.begin() + group.rank());
  const at::Tensor terms =
      ops::softmax_terms(logits, own.masked_fill((own < 0) | (own >= logits.size(-1)), ops::kIgnoreIndex));

  const at::Tensor all =
      detail::gather_shards(terms.unsqueeze(0), 0, std::vector<int64_t>(group.size(), 1), group).to(at::kDouble);
  const at::Tensor losses = all.select(-1, 0).logsumexp(0) - all.select(-1, 1).sum(0);
  return losses.masked_fill(indices == ops::kIgnoreIndex, 0).sum().to(terms.scalar_type());
}

}  // namespace braid
