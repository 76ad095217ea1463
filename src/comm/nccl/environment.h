#pragma once

#include <string>

namespace braid::detail {

// These set the variables that NCCL and c10d read, and so must be called before braid makes its first NCCL backend.

/// Leaves the handling of errors and timeouts to braid.
void configure_nccl_errors();

/// Has NCCL use `interface`, which may be a list.
void choose_nccl_interface(const std::string& interface);

/// Has NCCL listen where the rank does, at `address`, or on the `interface` that the user has named.
void configure_nccl_network(const std::string& address, const std::string& interface);

}  // namespace braid::detail
