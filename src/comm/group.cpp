#include <braid/comm/counter.h>
#include <braid/comm/group.h>
#include <braid/error.h>

#include "comm/arguments.h"
#include "comm/connection.h"
#include "comm/dispatch.h"
#include "comm/rehearsal.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace braid {
namespace {

using detail::bytes_by_rank;
using detail::check_dense;
using detail::check_parts;
using detail::check_reducible;

int64_t total_bytes(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += static_cast<int64_t>(tensor.nbytes());
  return bytes;
}

void rehearse(const detail::Request& request, int ranks) {
  if (request.inputs.empty() && request.operation != Operation::Recv) return;
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    const at::Tensor output = request.outputs[i].detach();
    if (request.operation == Operation::AllGather) {
      output.copy_(request.inputs[i].detach().flatten().repeat({ranks}).view(output.sizes()));
    } else {
      output.zero_();
    }
  }
}

}  // namespace

bool& detail::Rehearsal::active() {
  thread_local bool active = false;
  return active;
}

Group::Group(std::shared_ptr<const detail::Connection> connection, std::string name, at::Device device)
    : connection_(std::move(connection)), name_(std::move(name)), device_(device) {}

int Group::rank() const { return connection_ ? connection_->roster.rank : 0; }

int Group::size() const { return connection_ ? connection_->roster.size() : 1; }

Backend Group::backend() const { return connection_ ? connection_->backend : Backend::Auto; }

bool Group::includes(const Group& other, int rank) const {
  if (rank == other.rank()) return true;
  if (!connection_ || !other.connection_) return false;
  const detail::Roster& ours = connection_->roster;
  const detail::Roster& theirs = other.connection_->roster;
  if (ours.session == theirs.session) return std::ranges::binary_search(ours.world_ranks, theirs.world_ranks.at(rank));
  const std::string& process = theirs.session->processes[theirs.world_ranks.at(rank)];
  return std::ranges::any_of(ours.world_ranks, [&](int member) { return ours.session->processes[member] == process; });
}

Future Group::all_reduce(at::TensorList tensors, Reduce reduce) const {
  check_dense(Operation::AllReduce, tensors);
  check_reducible(Operation::AllReduce, tensors, reduce);
  return issue({.operation = Operation::AllReduce, .outputs = tensors.vec(), .reduce = reduce});
}

Future Group::all_gather(at::TensorList outputs, at::TensorList inputs) const {
  check_parts(Operation::AllGather, outputs, inputs, size());
  return issue({.operation = Operation::AllGather, .outputs = outputs.vec(), .inputs = inputs.vec()});
}

Future Group::all_gather_uneven(at::TensorList outputs, at::TensorList inputs, at::IntArrayRef rows) const {
  detail::check_rows(outputs, inputs, rows, rank(), size());
  return issue({.operation = Operation::AllGatherUneven,
                .outputs = outputs.vec(),
                .inputs = inputs.vec(),
                .row_offsets = detail::offsets_of(rows)});
}

Future Group::reduce_scatter(at::TensorList outputs, at::TensorList inputs, Reduce reduce) const {
  check_parts(Operation::ReduceScatter, /*wholes=*/inputs, /*parts=*/outputs, size());
  check_reducible(Operation::ReduceScatter, inputs, reduce);
  return issue(
      {.operation = Operation::ReduceScatter, .outputs = outputs.vec(), .inputs = inputs.vec(), .reduce = reduce});
}

Future Group::broadcast(at::TensorList tensors, int root) const {
  check_dense(Operation::Broadcast, tensors);
  check_peer(Operation::Broadcast, root);
  return issue({.operation = Operation::Broadcast, .outputs = tensors.vec(), .peer = root});
}

Future Group::reduce(at::TensorList tensors, int root, Reduce reduce) const {
  check_dense(Operation::Reduce, tensors);
  check_reducible(Operation::Reduce, tensors, reduce);
  check_peer(Operation::Reduce, root);
  detail::Request request{.operation = Operation::Reduce, .reduce = reduce, .peer = root};
  (rank() == root ? request.outputs : request.inputs) = tensors.vec();
  return issue(std::move(request));
}

Future Group::gather(at::TensorList outputs, at::TensorList inputs, int root) const {
  check_dense(Operation::Gather, inputs);
  check_peer(Operation::Gather, root);
  if (rank() == root) check_parts(Operation::Gather, outputs, inputs, size());
  return issue({.operation = Operation::Gather,
                .outputs = rank() == root ? outputs.vec() : Tensors(),
                .inputs = inputs.vec(),
                .peer = root});
}

Future Group::scatter(at::TensorList outputs, at::TensorList inputs, int root) const {
  check_dense(Operation::Scatter, outputs);
  check_peer(Operation::Scatter, root);
  if (rank() == root) check_parts(Operation::Scatter, /*wholes=*/inputs, /*parts=*/outputs, size());
  return issue({.operation = Operation::Scatter,
                .outputs = outputs.vec(),
                .inputs = rank() == root ? inputs.vec() : Tensors(),
                .peer = root});
}

Future Group::all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_splits,
                         at::IntArrayRef input_splits) const {
  check_dense(Operation::AllToAll, {output, input});
  if (output.scalar_type() != input.scalar_type() || output.device() != input.device()) {
    throw UsageError("all_to_all: the output is {} on {}, but the input is {} on {}",
                     c10::toString(output.scalar_type()), output.device().str(), c10::toString(input.scalar_type()),
                     input.device().str());
  }
  detail::Request request{.operation = Operation::AllToAll,
                          .outputs = {output},
                          .inputs = {output.is_alias_of(input) ? input.detach().clone() : input},
                          .output_bytes = bytes_by_rank("output", output, output_splits, size()),
                          .input_bytes = bytes_by_rank("input", input, input_splits, size())};
  if (request.input_bytes[rank()] != request.output_bytes[rank()]) {
    throw UsageError("all_to_all: rank {} sends itself {} bytes, but expects {}", rank(), request.input_bytes[rank()],
                     request.output_bytes[rank()]);
  }
  return issue(std::move(request));
}

Future Group::barrier() const {
  if (connection_) connection_->roster.session->communicators->confirm();
  return issue({.operation = Operation::Barrier});
}

Future Group::send(const at::Tensor& tensor, int peer) const { return send_batch(tensor, peer); }

Future Group::recv(const at::Tensor& tensor, int peer) const { return recv_batch(tensor, peer); }

Future Group::send_batch(at::TensorList tensors, int peer) const {
  check_dense(Operation::Send, tensors);
  check_peer(Operation::Send, peer);
  return issue({.operation = Operation::Send, .inputs = tensors.vec(), .peer = peer});
}

Future Group::recv_batch(at::TensorList tensors, int peer) const {
  check_dense(Operation::Recv, tensors);
  check_peer(Operation::Recv, peer);
  return issue({.operation = Operation::Recv, .outputs = tensors.vec(), .peer = peer});
}

std::vector<std::string> Group::all_gather_text(const std::string& text) const {
  if (!connection_ || detail::Rehearsal::is_active()) return std::vector(size(), text);
  const auto gather = [&](std::string own, size_t padded) {
    own.resize(padded);
    const auto mine = at::empty({std::ssize(own)}, at::kByte);
    const auto all = at::empty({size() * std::ssize(own)}, at::kByte);
    std::memcpy(mine.data_ptr(), own.data(), padded);
    detail::dispatch(*connection_, {.operation = Operation::AllGather, .outputs = {all}, .inputs = {mine}}).wait();
    return std::string(static_cast<const char*>(all.const_data_ptr()), all.nbytes());
  };
  // A short text travels with its length, and needs no second round.
  constexpr size_t kShort = 64;
  const size_t length = text.size();
  const std::string counted = std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
  std::string all = gather(counted, kShort);
  std::vector<size_t> lengths(size());
  for (int peer = 0; peer < size(); ++peer) std::memcpy(&lengths[peer], all.data() + (peer * kShort), sizeof length);
  const size_t stride = std::max(kShort, sizeof length + std::ranges::max(lengths));
  if (stride > kShort) all = gather(counted, stride);

  std::vector<std::string> texts(size());
  for (int peer = 0; peer < size(); ++peer) texts[peer] = all.substr((peer * stride) + sizeof length, lengths[peer]);
  return texts;
}

Group Group::split(int color, std::string name) const {
  if (!connection_) return {nullptr, std::move(name), device_};
  const auto colors = all_gather_text(std::to_string(color));
  detail::Roster roster{connection_->roster.session, std::move(name)};
  std::vector<int> members;
  for (int peer = 0; peer < size(); ++peer) {
    if (colors[peer] != colors[rank()]) continue;
    if (peer == rank()) roster.rank = roster.size();
    members.push_back(peer);
    roster.world_ranks.push_back(connection_->roster.world_ranks[peer]);
  }

  const std::string key = fmt::format("{}/{}.{}", connection_->key, connection_->splits++, color);
  Group group = detail::connect(roster, key, [&](const std::string& text) {
    const auto all = all_gather_text(text);
    std::vector<std::string> texts(members.size());
    std::ranges::transform(members, texts.begin(), [&](int peer) { return all[peer]; });
    return texts;
  });
  // The rank that hosts the store must not leave while another group still connects through it.
  detail::dispatch(*connection_, {.operation = Operation::Barrier}).wait();
  return group;
}

Group Group::tagged(std::string name) const {
  Group handle = *this;
  if (connection_) handle.tag_ = std::make_shared<detail::Tag>(detail::Tag{std::move(name), connection_->tags++});
  return handle;
}

Future Group::issue(detail::Request request) const {
  if (!connection_) {
    detail::copy_each(request.outputs, request.inputs);
    return {};
  }
  if (detail::Rehearsal::is_active()) {
    rehearse(request, size());
    return {};
  }
  for (const Tensors* tensors : {&request.outputs, &request.inputs}) {
    for (const auto& tensor : *tensors) {
      if (tensor.is_cpu() || tensor.device() == device_) continue;
      throw UsageError("{}: a tensor is on {}, but must be on the CPU{}", to_string(request.operation),
                       tensor.device().str(),
                       device_.is_cpu() ? ", unless init is given a device" : " or on " + device_.str());
    }
  }
  request.tag = tag_;
  CommCounter::record(name_, request.operation, std::max(total_bytes(request.outputs), total_bytes(request.inputs)));
  return detail::dispatch(*connection_, std::move(request));
}

void Group::check_peer(Operation operation, int peer) const {
  if (peer < 0 || peer >= size()) {
    throw UsageError("{}: there is no rank {} in group '{}', whose ranks are 0 to {}", to_string(operation), peer,
                     name_, size() - 1);
  }
  if (peer == rank() && detail::is_transfer(operation)) {
    throw UsageError("{}: rank {} of group '{}' cannot be its own peer", to_string(operation), peer, name_);
  }
}

}  // namespace braid
