#pragma once

#include <braid/comm/session.h>
#include <braid/comm/shm/segment.h>
#include <braid/comm/transport.h>

#include <memory>

namespace braid::detail::shm {

/// A transport through `segment`, which every rank of `roster` has opened.
std::shared_ptr<Transport> make_transport(Roster roster, std::unique_ptr<Segment> segment);

}  // namespace braid::detail::shm
