#pragma once

#include "comm/gloo/lane.h"
#include "comm/header.h"

namespace braid::detail {

/// A member of a group, and the collective that it has called.
struct Caller {
  int64_t rank = 0;
  Header header;
};

/// Collective, and a barrier. Returns a member whose header is not `own`, or this rank if all members agree.
Caller find_dissenter(c10d::Backend& backend, Lane& lane, const Header& own);

}  // namespace braid::detail
