#include "comm/gloo/two_levels.h"

#include "comm/c10d/packed.h"
#include "comm/gloo/backend.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {

TwoLevels::TwoLevels(std::vector<std::vector<int>> hosts, int rank, std::shared_ptr<Transport> local,
                     c10::intrusive_ptr<c10d::Backend> leaders)
    : members_(hosts), hosts_(std::ssize(hosts)), local_(std::move(local)), leaders_(std::move(leaders)) {
  std::vector<int64_t> slots;
  for (const auto& members : hosts) {
    widest_ = std::max(widest_, std::ssize(members));
    slots.resize(slots.size() + members.size());
  }
  for (int64_t host = 0; host < hosts_; ++host) {
    for (int64_t i = 0; i < std::ssize(hosts[host]); ++i) {
      slots[hosts[host][i]] = (host * widest_) + i;
      if (hosts[host][i] == rank) std::tie(neighbours_, host_, local_rank_) = std::tuple(hosts[host], host, i);
    }
  }
  slots_ = at::tensor(slots);
}

bool TwoLevels::carry_out(const Request& request, Lane& lane) const {
  switch (request.operation) {
    case Operation::AllReduce:
    case Operation::ReduceScatter:
      reduce(request, lane);
      return true;
    case Operation::Reduce:
      reduce_to_root(request, lane);
      return true;
    case Operation::AllGather:
      gather(request, lane);
      return true;
    case Operation::AllGatherUneven:
      gather_unevenly(request, lane);
      return true;
    default:
      return false;
  }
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

// Each host reduces to its leader, the leaders to the one on the root's host, and that one passes the result on.
void TwoLevels::reduce_to_root(const Request& request, Lane& lane) const {
  const Reduce how = request.reduce == Reduce::Mean ? Reduce::Sum : request.reduce;
  const int64_t slot = slots_.const_data_ptr<int64_t>()[request.peer];
  const auto root_host = static_cast<int>(slot / widest_);
  const bool is_root = !request.outputs.empty();
  for (const auto& [type, tensors] : by_reduction_type(is_root ? request.outputs : request.inputs)) {
    const Packed terms(tensors, 1, type);
    at::Tensor sum = terms.pack();
    if (!is_root && sum.is_alias_of(tensors.front())) sum = sum.clone();
    const auto reduction = [&](int root, bool receives) {
      Request step{.operation = Operation::Reduce, .reduce = how, .peer = root};
      (receives ? step.outputs : step.inputs).push_back(sum);
      return step;
    };
    within_host(reduction(0, local_rank_ == 0));
    if (leaders_) lane.complete(start_gloo_calls(*leaders_, reduction(root_host, host_ == root_host)));
    if (host_ == root_host && slot % widest_ != 0) within_host({.operation = Operation::Broadcast, .outputs = {sum}});
    if (!is_root) continue;
    if (request.reduce == Reduce::Mean) sum.div_(slots_.numel());
    terms.unpack();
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

// The ranks' bytes are gathered end to end, host by host.
void TwoLevels::gather_unevenly(const Request& request, Lane& lane) const {
  std::vector<Packed> parts;
  std::vector<int64_t> host_bytes(hosts_);
  std::vector<int64_t> neighbour_bytes;
  for (int64_t host = 0; host < hosts_; ++host) {
    for (const int member : members_[host]) {
      const int64_t bytes = parts.emplace_back(output_parts(request, member), 1, at::kByte).matrix().numel();
      host_bytes[host] += bytes;
      if (host == host_) neighbour_bytes.push_back(bytes);
    }
  }
  const std::vector<int64_t> host_offsets = offsets_of(host_bytes);
  const at::Tensor all = at::empty({host_offsets.back()}, at::kByte);
  const at::Tensor ours = all.narrow(0, host_offsets[host_], host_bytes[host_]);
  const at::Tensor own = Packed(request.inputs, 1, at::kByte).pack();
  within_host({.operation = Operation::AllGatherUneven,
               .outputs = {ours},
               .inputs = {own},
               .row_offsets = offsets_of(neighbour_bytes)});
  across_hosts({.operation = Operation::AllGatherUneven,
                .outputs = {all},
                .inputs = {local_ ? ours : own},
                .row_offsets = host_offsets},
               lane);
  int64_t start = 0;
  for (const Packed& part : parts) {
    part.flat().copy_(all.narrow(0, start, part.matrix().numel()));
    part.unpack();
    start += part.matrix().numel();
  }
}

void TwoLevels::within_host(Request request) const {
  if (local_) local_->start(std::move(request)).wait();
}

void TwoLevels::across_hosts(const Request& request, Lane& lane) const {
  if (leaders_) lane.complete(start_gloo_calls(*leaders_, request));
  within_host({.operation = Operation::Broadcast, .outputs = request.outputs});
}

}  // namespace braid::detail
