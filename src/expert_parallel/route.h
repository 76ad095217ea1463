#pragma once

#include <braid/comm/group.h>

#include <memory>
#include <vector>

namespace braid::detail {

/// The way of one call's rows to their experts' ranks, and back. Both directions are differentiable collectives, and
/// each is the other's backward.
///
/// A rank's rows are sorted by expert, and so by the rank that they go to. They arrive sorted by the rank that sent
/// them, and then by expert. The experts need the transposed order: by expert, and then by sender.
class Route : public std::enable_shared_from_this<Route> {
 public:
  /// Exchanges `counts` [experts], for which the host of a GPU waits. `rows` are at least as many as their sum. `name`
  /// is that of the experts' module.
  Route(const at::Tensor& counts, const at::Tensor& rows, Group group, const std::string& name);

  /// The number of rows that each of this rank's experts gets, on the CPU.
  const at::Tensor& own_counts() const { return own_counts_; }
  /// The sum of `own_counts`.
  int64_t arriving_rows() const { return order_.numel(); }

  /// Returns the rows of all ranks for this rank's experts.
  at::Tensor to_experts(const at::Tensor& rows) const;
  /// Takes a row for each of those that `to_experts` returns, and returns a row for each of those that it takes.
  at::Tensor from_experts(const at::Tensor& rows) const;

 private:
  using Direction = at::Tensor (Route::*)(const at::Tensor&) const;
  at::Tensor with_backward(at::Tensor result, const at::Tensor& input, Direction backward) const;

  Group group_;
  int64_t rows_;
  std::vector<int64_t> leaving_;   // The number of rows for each rank.
  std::vector<int64_t> arriving_;  // The number of rows from each rank.
  at::Tensor own_counts_;
  at::Tensor order_;  // For each row in the experts' order, its index in the order of arrival.
  at::Tensor inverse_order_;
};

}  // namespace braid::detail
