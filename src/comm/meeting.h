#pragma once

#include "comm/session.h"
#include "support/place.h"

#include <memory>

namespace braid::detail {

/// Meets the job's other ranks at `place`, and gives the session its `store` and its `address`. From then on a rank
/// listens only at that address: on loopback if all ranks are on one host, and otherwise where the others reach it.
void meet(const Place& place, const std::shared_ptr<Session>& session);

}  // namespace braid::detail
