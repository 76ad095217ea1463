#pragma once

#include "comm/transport.h"

#include <memory>
#include <string>

namespace braid::detail {

/// A transport for tensors on the session's GPU. `host` is the same group's transport for those on the CPU.
std::shared_ptr<Transport> make_nccl_transport(Roster roster, std::string key, std::shared_ptr<Transport> host);

}  // namespace braid::detail
