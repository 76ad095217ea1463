#include "c_api/handles.h"

#include <ATen/ops/cat.h>

namespace braid::c_api {
namespace {

/// Starts an operation, and hands its future out or waits for it.
braid_status run_operation(std::string_view function, const braid_group* group, braid_future** future,
                           c10::function_ref<Future(const Group&)> start) {
  return guarded(function, [&] {
    if (future != nullptr) *future = nullptr;
    const Future started = start(group_of(group));
    future == nullptr ? started.wait() : hand_out(*future, std::make_shared<Future>(started));
  });
}

Reduce reduction_of(int op) {
  return from_enum(std::array{Reduce::Sum, Reduce::Mean, Reduce::Max, Reduce::Min}, op, "op", "braid_reduce_op");
}

/// The tensor that only the root needs, as a list.
Tensors tensor_on_root(const braid_tensor* tensor, std::string_view name, const Group& group, int root) {
  return group.rank() == root ? Tensors{tensor_of(tensor, name)} : Tensors();
}

at::IntArrayRef splits_of(const int64_t* splits, const Group& group) {
  return splits == nullptr ? at::IntArrayRef() : at::IntArrayRef(splits, group.size());
}

}  // namespace

extern "C" {

braid_status braid_wait(braid_future* future) {
  return guarded(__func__, [&] { object_of<Future>(future, "future", /*remove=*/true)->wait(); });
}

braid_status braid_all_reduce(const braid_group* group, braid_tensor* tensor, int op, braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.all_reduce(tensor_of(tensor, "tensor"), reduction_of(op));
  });
}

braid_status braid_reduce(const braid_group* group, braid_tensor* tensor, int root, int op, braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.reduce(tensor_of(tensor, "tensor"), root, reduction_of(op));
  });
}

braid_status braid_reduce_scatter(const braid_group* group, braid_tensor* output, const braid_tensor* input, int op,
                                  braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.reduce_scatter(tensor_of(output, "output"), tensor_of(input, "input"), reduction_of(op));
  });
}

braid_status braid_broadcast(const braid_group* group, braid_tensor* tensor, int root, braid_future** future) {
  return run_operation(__func__, group, future,
                       [&](const Group& ranks) { return ranks.broadcast(tensor_of(tensor, "tensor"), root); });
}

braid_status braid_all_gather(const braid_group* group, braid_tensor* output, const braid_tensor* input,
                              braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.all_gather(tensor_of(output, "output"), tensor_of(input, "input"));
  });
}

braid_status braid_all_gather_uneven(const braid_group* group, braid_tensor** output, const braid_tensor* input,
                                     int64_t* rows) {
  return guarded(__func__, [&] {
    braid_tensor*& place = cleared(output, "output");
    const Tensors parts = group_of(group).all_gather_uneven(tensor_of(input, "input"));
    for (size_t rank = 0; rows != nullptr && rank < parts.size(); ++rank) rows[rank] = parts[rank].size(0);
    hand_out(place, std::make_shared<at::Tensor>(at::cat(parts)));
  });
}

braid_status braid_gather(const braid_group* group, braid_tensor* output, const braid_tensor* input, int root,
                          braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.gather(tensor_on_root(output, "output", ranks, root), tensor_of(input, "input"), root);
  });
}

braid_status braid_scatter(const braid_group* group, braid_tensor* output, const braid_tensor* input, int root,
                           braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.scatter(tensor_of(output, "output"), tensor_on_root(input, "input", ranks, root), root);
  });
}

braid_status braid_all_to_all(const braid_group* group, braid_tensor* output, const braid_tensor* input,
                              const int64_t* output_splits, const int64_t* input_splits, braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) {
    return ranks.all_to_all(tensor_of(output, "output"), tensor_of(input, "input"), splits_of(output_splits, ranks),
                            splits_of(input_splits, ranks));
  });
}

braid_status braid_barrier(const braid_group* group, braid_future** future) {
  return run_operation(__func__, group, future, [&](const Group& ranks) { return ranks.barrier(); });
}

braid_status braid_send(const braid_group* group, const braid_tensor* tensor, int peer, braid_future** future) {
  return run_operation(__func__, group, future,
                       [&](const Group& ranks) { return ranks.send(tensor_of(tensor, "tensor"), peer); });
}

braid_status braid_recv(const braid_group* group, braid_tensor* tensor, int peer, braid_future** future) {
  return run_operation(__func__, group, future,
                       [&](const Group& ranks) { return ranks.recv(tensor_of(tensor, "tensor"), peer); });
}

}  // extern "C"

}  // namespace braid::c_api
