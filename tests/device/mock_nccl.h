#pragma once

#include "comm/session.h"

namespace braid::test {

/// Gives each rank a mock device of its own, joined by a backend that moves tensors through the session's store. As in
/// NCCL, the first transfer between two ranks blocks until both have come to it. It only sums.
void use_mock_nccl(detail::Session& session);

}  // namespace braid::test
