#pragma once

#include <string>

namespace braid::detail {

/// Sets the environment variables of NCCL and of c10d's backend for it, which read them only once. `address` is where
/// this rank listens, and `interface` is the one that the user has given to braid, if any.
void configure_nccl(const std::string& address, const std::string& interface);

}  // namespace braid::detail
