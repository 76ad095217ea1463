#pragma once

/// \file
/// The small types that the communication interface shares.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace braid {

/// A list of tensors: what a layer takes and returns.
using Tensors = std::vector<at::Tensor>;

/// How a reduction combines the ranks' values, element by element.
enum class Reduce : uint8_t {
  Sum,   ///< The sum over the ranks.
  Mean,  ///< The sum divided by the number of ranks, for floating-point tensors only.
  Max,   ///< The largest value of any rank.
  Min,   ///< The smallest value of any rank.
};

/// The backend that carries a group's traffic.
enum class Backend : uint8_t {
  Auto,  ///< `Nccl` for ranks that each have a GPU, `Shm` for ranks that can share memory, and `Gloo` between hosts.
  Shm,   ///< braid's own collectives over shared memory, for ranks on one host.
  Gloo,  ///< PyTorch's Gloo, over TCP.
  Nccl,  ///< PyTorch's NCCL, for ranks that each have a GPU.
};

/// The operations of a `Group`, by which a `CommCounter` counts.
enum class Operation : uint8_t {
  AllReduce,        ///< `Group::all_reduce`
  AllGather,        ///< `Group::all_gather`
  ReduceScatter,    ///< `Group::reduce_scatter`
  Broadcast,        ///< `Group::broadcast`
  AllToAll,         ///< `Group::all_to_all`
  Barrier,          ///< `Group::barrier`
  Send,             ///< `Group::send` and `Group::send_batch`
  Recv,             ///< `Group::recv` and `Group::recv_batch`
  Gather,           ///< `Group::gather`
  Scatter,          ///< `Group::scatter`
  Reduce,           ///< `Group::reduce`
  AllGatherUneven,  ///< `Group::all_gather_uneven`
};

/// Returns the reduction's name in lower case, such as "mean".
std::string_view to_string(Reduce reduce);
/// Returns the backend's name in lower case, such as "shm".
std::string_view to_string(Backend backend);
/// Returns the name of the operation's function, such as "all_reduce".
std::string_view to_string(Operation operation);

}  // namespace braid
