#include "comm/c10d/calls.h"

#include "comm/c10d/packed.h"
#include "comm/dispatch.h"

#include <cmath>

namespace braid::detail {
namespace {

/// Turns the bits of floats into integers that are in the same order, and back again.
at::Tensor reorder_bits(const at::Tensor& bits) {
  const int64_t magnitude = bits.scalar_type() == at::kInt ? INT32_MAX : INT64_MAX;
  return bits.where(bits >= 0, bits.bitwise_xor(magnitude));
}

/// Floats as integers to take the maximum or minimum of. A NaN becomes the one that wins: Gloo's own would drop it.
at::Tensor as_ordered_integers(const at::Tensor& floats, Reduce reduce) {
  const auto nan = floats.new_full({}, reduce == Reduce::Max ? NAN : -NAN);
  return reorder_bits(
      nan.where(floats.isnan(), floats).view(floats.scalar_type() == at::kFloat ? at::kInt : at::kLong));
}

// Not every backend has an average, and one that accepts it may return the sum. So a mean is a sum, divided here.
std::vector<Call> start_reductions(c10d::Backend& backend, const Request& request) {
  const c10d::ReduceOp op = request.reduce == Reduce::Max   ? c10d::ReduceOp::MAX
                            : request.reduce == Reduce::Min ? c10d::ReduceOp::MIN
                                                            : c10d::ReduceOp::SUM;
  const int divisor = request.reduce == Reduce::Mean ? backend.getSize() : 1;
  const auto inputs = by_reduction_type(request.inputs);
  const bool only_gives = request.outputs.empty();
  std::vector<Call> calls;
  for (const auto& [type, tensors] : only_gives ? inputs : by_reduction_type(request.outputs)) {
    const Packed result(tensors, 1, type);
    const bool scatter = request.operation == Operation::ReduceScatter;
    const bool as_integers = at::isFloatingType(type) && op != c10d::ReduceOp::SUM;
    at::Tensor input = scatter ? Packed(inputs.at(type), backend.getSize(), type).pack() : result.pack();
    if (as_integers) input = as_ordered_integers(input, request.reduce);
    // Gloo's reduce leaves partial sums in the tensor of every rank.
    if (only_gives && input.is_alias_of(tensors.front())) input = input.clone();
    at::Tensor output = scatter ? result.flat().view(input.scalar_type()) : input;

    Call& call = calls.emplace_back(Call{.input = input});
    if (scatter) {
      c10d::ReduceScatterOptions options;
      options.reduceOp = op;
      call.work = backend._reduce_scatter_base(output, input, options);
    } else if (Tensors list{output}; request.operation == Operation::Reduce) {
      c10d::ReduceOptions options;
      options.reduceOp = op;
      options.rootRank = request.peer;
      call.work = backend.reduce(list, options);
    } else {
      c10d::AllreduceOptions options;
      options.reduceOp = op;
      call.work = backend.allreduce(list, options);
    }
    call.unpack = [result, output, as_integers, divisor, only_gives] {
      if (only_gives) return;
      if (as_integers) result.flat().view(output.scalar_type()).copy_(reorder_bits(output));
      if (divisor != 1) output.div_(divisor);
      result.unpack();
    };
  }
  return calls;
}

c10::intrusive_ptr<c10d::Work> start_broadcast(c10d::Backend& backend, const Packed& data, int root) {
  Tensors list{backend.getRank() == root ? data.pack() : data.flat()};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return backend.broadcast(list, options);
}

/// Each rank that has rows broadcasts them, so that no padding travels.
std::vector<Call> start_uneven_all_gather(c10d::Backend& backend, const Request& request) {
  std::vector<Call> calls;
  for (int rank = 0; rank < backend.getSize(); ++rank) {
    const Tensors parts = output_parts(request, rank);
    const Packed part(parts, 1, at::kByte);
    if (part.empty()) continue;
    if (rank == backend.getRank()) copy_each(parts, request.inputs);
    calls.push_back({start_broadcast(backend, part, rank), [part] { part.unpack(); }});
  }
  return calls;
}

/// Gloo's all-to-all would connect every pair of ranks, even those that exchange nothing.
c10::intrusive_ptr<c10d::Work> start_with_root_on_gloo(c10d::Backend& backend, const Request& request,
                                                       const at::Tensor& output, const at::Tensor& input) {
  const bool gathers = request.operation == Operation::Gather;
  Tensors part{(gathers ? input : output).flatten()};
  std::vector<Tensors> whole;
  if (backend.getRank() == request.peer) whole = {(gathers ? output : input).view({backend.getSize(), -1}).unbind()};
  if (gathers) {
    c10d::GatherOptions options;
    options.rootRank = request.peer;
    return backend.gather(whole, part, options);
  }
  c10d::ScatterOptions options;
  options.rootRank = request.peer;
  return backend.scatter(part, whole, options);
}

/// On GPUs, a gather or a scatter is an all-to-all in which bytes pass only between the root and each rank.
c10::intrusive_ptr<c10d::Work> start_with_root(c10d::Backend& backend, const Request& request, at::Tensor output,
                                               at::Tensor input) {
  const bool gathers = request.operation == Operation::Gather;
  const at::Tensor& part = gathers ? input : output;
  std::vector<int64_t> part_bytes(backend.getSize());
  part_bytes[request.peer] = part.numel();
  std::vector<int64_t> whole_bytes(backend.getSize(), backend.getRank() == request.peer ? part.numel() : 0);
  if (backend.getRank() != request.peer) (gathers ? output : input) = part.new_empty({0});
  return backend.alltoall_base(output, input, gathers ? whole_bytes : part_bytes, gathers ? part_bytes : whole_bytes);
}

/// The inputs of an operation that only moves bytes, end to end, and a scatter's rank by rank. An all-gather's are cast
/// to its outputs' dtype, which is then the same for all.
at::Tensor pack_inputs(const Request& request, int ranks) {
  const at::ScalarType type = request.casts_inputs() ? request.outputs.front().scalar_type() : at::kByte;
  return Packed(request.inputs, request.operation == Operation::Scatter ? ranks : 1, type).pack().view(at::kByte);
}

/// Starts an operation that only moves bytes. Returns null if there are none.
c10::intrusive_ptr<c10d::Work> start_movement(c10d::Backend& backend, const Request& request, const Packed& result,
                                              const at::Tensor& packed_input) {
  Tensors output{result.flat()};
  Tensors input{packed_input};
  if (request.operation == Operation::AllToAll) {
    auto output_bytes = request.output_bytes;
    auto input_bytes = request.input_bytes;
    return backend.alltoall_base(output[0], input[0], output_bytes, input_bytes);
  }
  if (result.empty() && input[0].numel() == 0) return {};
  if (request.operation == Operation::AllGather) return backend._allgather_base(output[0], input[0]);
  if (request.operation == Operation::Send) return backend.send(input, request.peer, /*tag=*/0);
  if (request.operation == Operation::Recv) return backend.recv(output, request.peer, /*tag=*/0);
  if (request.operation == Operation::Broadcast) return start_broadcast(backend, result, request.peer);
  const at::Tensor& part = request.operation == Operation::Gather ? input[0] : output[0];
  if (part.is_cpu()) return start_with_root_on_gloo(backend, request, output[0], input[0]);
  return start_with_root(backend, request, output[0], input[0]);
}

}  // namespace

std::vector<Call> start_calls(c10d::Backend& backend, const Request& request) {
  if (is_reduction(request.operation)) return start_reductions(backend, request);
  if (request.operation == Operation::AllGatherUneven) return start_uneven_all_gather(backend, request);
  const bool gathers = request.operation == Operation::AllGather || request.operation == Operation::Gather;
  const Packed result(request.outputs, gathers ? backend.getSize() : 1, at::kByte);
  const at::Tensor input = pack_inputs(request, backend.getSize());
  auto work = start_movement(backend, request, result, input);
  if (!work) return {};
  return {{std::move(work), [result] { result.unpack(); }, input}};
}

}  // namespace braid::detail
