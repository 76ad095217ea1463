#pragma once

// Ranks that can already exchange a few short texts use that to find the address at which all can reach rank 0, and
// then meet there as any job does. Whatever fails on one rank meanwhile is thrown on all, since the program's own
// exchange may have no timeout.

#include "comm/connection.h"

namespace braid::detail {

/// No text that `introduce` exchanges is longer than this, or holds a zero byte.
constexpr size_t kLongestIntroduction = 1000;

/// Gives the session its key, store and address, and the GPU that the program has chosen. Collective.
void introduce(const Exchange& exchange, const std::shared_ptr<Session>& session);

}  // namespace braid::detail
