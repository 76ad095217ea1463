#pragma once

#include <braid/comm/session.h>
#include <braid/comm/transport.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <memory>

namespace braid::detail {

/// A transport over a c10d backend that connects the ranks of `roster`.
std::shared_ptr<Transport> make_c10d_transport(Roster roster, c10::intrusive_ptr<c10d::Backend> backend);

}  // namespace braid::detail
