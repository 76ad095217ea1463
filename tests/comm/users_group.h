#pragma once

#include "comm/gloo/backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace braid::test {

/// c10d's ProcessGroupGloo, as a program of the user's own would have made it.
inline c10::intrusive_ptr<c10d::Backend> users_gloo(c10::intrusive_ptr<c10d::Store> store, const std::string& name,
                                                    int rank, int size, const std::string& address = "127.0.0.1") {
  const auto session = std::make_shared<detail::Session>();
  session->store = std::move(store);
  session->rank = rank;
  session->size = size;
  session->address = address;
  return detail::make_gloo_backend(detail::whole_job(session), name, session->store);
}

/// The broadcast of `backend`, as `init_from_broadcast` takes it.
inline auto broadcast_of(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return [backend](void* data, size_t bytes, int root) {
    Tensors tensors{at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    backend->broadcast(tensors, options)->wait();
  };
}

}  // namespace braid::test
