#include "comm/gloo/two_levels.h"

#include "comm/c10d/packed.h"
#include "comm/gloo/backend.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {

TwoLevels::TwoLevels(std::vector<std::vector<int>> hosts, int rank, std::shared_ptr<Transport> local,
                     c10::intrusive_ptr<c10d::Backend> leaders)
    : hosts_(std::ssize(hosts)), local_(std::move(local)), leaders_(std::move(leaders)) {
  std::vector<int64_t> slots;
  for (const auto& members : hosts) {
    widest_ = std::max(widest_, std::ssize(members));
    slots.resize(slots.size() + members.size());
  }
  for (int64_t host = 0; host < hosts_; ++host) {
    for (int64_t i = 0; i < std::ssize(hosts[host]); ++i) {
      slots[hosts[host][i]] = (host * widest_) + i;
      if (hosts[host][i] == rank) std::tie(neighbours_, local_rank_) = std::pair(hosts[host], i);
    }
  }
  slots_ = at::tensor(slots);
}

bool TwoLevels::carry_out(const Request& request, Lane& lane) const {
  const bool reduces = request.operation == Operation::AllReduce || request.operation == Operation::ReduceScatter;
  if (reduces) reduce(request, lane);
  if (request.operation == Operation::AllGather) gather(request, lane);
  return reduces || request.operation == Operation::AllGather;
}

std::optional<Future> TwoLevels::start_locally(Request& transfer) const {
  const auto peer = std::ranges::find(neighbours_, transfer.peer);
  if (peer == neighbours_.end()) return std::nullopt;
  transfer.peer = static_cast<int>(peer - neighbours_.begin());
  return local_->start(std::move(transfer));
}

void TwoLevels::reduce(const Request& request, Lane& lane) const {
  const Reduce how = request.reduce == Reduce::Mean ? Reduce::Sum : request.reduce;
  const auto inputs = by_reduction_type(request.inputs);
  for (const auto& [type, tensors] : by_reduction_type(request.outputs)) {
    const Packed result(tensors, 1, type);
    if (request.operation == Operation::AllReduce) {
      const Request sum{.operation = Operation::AllReduce, .outputs = {result.pack()}, .reduce = how};
      within_host(sum);
      across_hosts(sum, lane);
    } else {
      const Packed terms(inputs.at(type), slots_.numel(), type);
      terms.pack();
      const int64_t columns = terms.matrix().size(1);
      const at::Tensor all = at::zeros({hosts_ * widest_, columns}, type).index_copy_(0, slots_, terms.matrix());
      const at::Tensor ours = at::empty({widest_, columns}, type);
      within_host({.operation = Operation::AllReduce, .outputs = {all}, .reduce = how});
      across_hosts({.operation = Operation::ReduceScatter, .outputs = {ours}, .inputs = {all}, .reduce = how}, lane);
      result.flat().copy_(ours[local_rank_]);
    }
    if (request.reduce == Reduce::Mean) result.flat().div_(slots_.numel());
    result.unpack();
  }
}

void TwoLevels::gather(const Request& request, Lane& lane) const {
  const at::Tensor own = Packed(request.inputs, 1, at::kByte).pack();
  if (own.numel() == 0) return;
  const at::Tensor ours = at::zeros({widest_, own.numel()}, at::kByte);
  const at::Tensor all = at::empty({hosts_ * widest_, own.numel()}, at::kByte);
  ours[local_rank_].copy_(own);
  within_host({.operation = Operation::AllGather,
               .outputs = {ours.narrow(0, 0, std::ssize(neighbours_))},
               .inputs = {ours[local_rank_]}});
  across_hosts({.operation = Operation::AllGather, .outputs = {all}, .inputs = {ours}}, lane);
  const Packed result(request.outputs, slots_.numel(), at::kByte);
  at::Tensor rows = result.matrix();
  at::index_select_out(rows, all, 0, slots_);
  result.unpack();
}

void TwoLevels::within_host(Request request) const {
  if (local_) local_->start(std::move(request)).wait();
}

void TwoLevels::across_hosts(const Request& request, Lane& lane) const {
  if (leaders_) lane.complete(start_gloo_calls(*leaders_, request));
  within_host({.operation = Operation::Broadcast, .outputs = request.outputs});
}

}  // namespace braid::detail
