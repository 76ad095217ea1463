#pragma once

#include <braid/comm/session.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <string>

namespace braid::detail {

/// Connects the ranks of `roster` with Gloo, through the session's store under `key`. It listens on the interface that
/// GLOO_SOCKET_IFNAME names, or else on loopback for a job on loopback, or else on the address of the host's name.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key);

}  // namespace braid::detail
