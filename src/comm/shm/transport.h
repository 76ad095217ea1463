#pragma once

#include "comm/session.h"
#include "comm/shm/segment.h"
#include "comm/transport.h"

#include <memory>

namespace braid::detail::shm {

/// A transport through `segment`, which every rank of `roster` has opened.
std::shared_ptr<Transport> make_transport(Roster roster, std::unique_ptr<Segment> segment);

}  // namespace braid::detail::shm
