#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace braid {

using Tensors = std::vector<at::Tensor>;

/// How a reduction combines the ranks' values. Mean is for floating-point tensors only.
enum class Reduce : uint8_t { Sum, Mean, Max, Min };

/// The backend that carries a group's traffic. Auto chooses Nccl for ranks that each have a GPU, Shm for ranks that can
/// share memory, and Gloo between hosts.
enum class Backend : uint8_t { Auto, Shm, Gloo, Nccl };

/// The operations of a `Group`, by which a `CommCounter` counts.
enum class Operation : uint8_t { AllReduce, AllGather, ReduceScatter, Broadcast, AllToAll, Barrier, Send, Recv };

/// Returns the value's name in lower case: "mean", "shm", "all_reduce".
std::string_view to_string(Reduce reduce);
std::string_view to_string(Backend backend);
std::string_view to_string(Operation operation);

}  // namespace braid
