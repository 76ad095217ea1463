#include "expert_parallel/route.h"

#include <braid/error.h>
#include <braid/tensor_parallel/partition.h>

#include "tensor_parallel/collectives.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

#include <numeric>

namespace braid::detail {
namespace {

int64_t sum_of(const std::vector<int64_t>& numbers) { return std::reduce(numbers.begin(), numbers.end()); }

at::Tensor new_rows(const at::Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.front() = rows;
  return like.new_empty(shape);
}

/// `rows` rows lie in runs of `counts[i][j]`, sorted by i and then by j. Returns their indices sorted by j and then by
/// i.
at::Tensor transposed_order(const at::Tensor& counts, int64_t rows) {
  const auto starts = [](const at::Tensor& lengths) { return lengths.cumsum(0) - lengths; };
  const at::Tensor lengths = counts.t().flatten();
  const at::Tensor shifts = starts(counts.flatten()).view(counts.sizes()).t().flatten() - starts(lengths);
  const at::Tensor places = at::arange(rows, counts.options());
  const at::Tensor runs = at::searchsorted(lengths.cumsum(0), places, /*out_int32=*/false, /*right=*/true);
  return places + shifts.index_select(0, runs);
}

struct RouteBackward : Node {
  explicit RouteBackward(std::function<at::Tensor(const at::Tensor&)> send) : send(std::move(send)) {}

  // A rank that got no gradient must still take part.
  Tensors apply(Tensors&& gradients) override {
    return {send(gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like())};
  }

  std::function<at::Tensor(const at::Tensor&)> send;
};

}  // namespace

Route::Route(const at::Tensor& counts, const at::Tensor& rows, Group group, const std::string& name)
    : group_(std::move(group)), rows_(rows.size(0)) {
  const int64_t experts = counts.numel();
  const Range own = even_part(experts, group_.rank(), group_.size());
  const at::Tensor all = stack_over_ranks(group_, counts.to(rows.device(), /*non_blocking=*/!rows.is_cpu()));
  const at::Tensor on_host = all.cpu();
  const auto sum = [&](int sender, Range range) {
    const int64_t* const first = on_host.const_data_ptr<int64_t>() + (sender * experts) + range.start;
    return std::reduce(first, first + range.length);
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    leaving_.push_back(sum(group_.rank(), even_part(experts, rank, group_.size())));
    arriving_.push_back(sum(rank, own));
  }
  if (on_host.min().item<int64_t>() < 0 || sum_of(leaving_) > rows_) {
    throw UsageError(
        "'{}' got {} rows, but counts whose sum is {} and whose least is {}; pass each expert's number of rows", name,
        rows_, sum_of(leaving_), on_host.min().item<int64_t>());
  }
  own_counts_ = on_host.narrow(1, own.start, own.length).sum(0);
  const at::Tensor by_sender = all.narrow(1, own.start, own.length).contiguous();
  order_ = transposed_order(by_sender, sum_of(arriving_));
  inverse_order_ = transposed_order(by_sender.t().contiguous(), sum_of(arriving_));
}

at::Tensor Route::to_experts(const at::Tensor& rows) const {
  const at::Tensor arrived = new_rows(rows, arriving_rows());
  group_.all_to_all(arrived, rows.detach().narrow(0, 0, sum_of(leaving_)), arriving_, leaving_).wait();
  return with_backward(arrived.index_select(0, order_.to(rows.device())), rows, &Route::from_experts);
}

at::Tensor Route::from_experts(const at::Tensor& rows) const {
  const at::Tensor by_rank = rows.detach().index_select(0, inverse_order_.to(rows.device()));
  const at::Tensor returned = new_rows(rows, rows_);
  const int64_t routed = sum_of(leaving_);
  returned.narrow(0, routed, rows_ - routed).zero_();
  group_.all_to_all(returned.narrow(0, 0, routed), by_rank, leaving_, arriving_).wait();
  return with_backward(returned, rows, &Route::to_experts);
}

at::Tensor Route::with_backward(at::Tensor result, const at::Tensor& input, Direction backward) const {
  if (!at::GradMode::is_enabled() || !input.requires_grad()) return result;
  const auto node = make_node<RouteBackward>(std::bind_front(backward, shared_from_this()));
  node->set_next_edges(gradient_edges(input));
  set_history(result, node);
  return result;
}

}  // namespace braid::detail
