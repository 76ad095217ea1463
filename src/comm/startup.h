#pragma once

// The steps that all ways of joining a job share. Between `open_session` and `start_job`, the ranks of a job of two or
// more must meet, which gives the session its store and its address.

#include "comm/session.h"

namespace braid::detail {

/// Throws a UsageError for options that this host cannot follow.
void check_options(const InitOptions& options);

std::shared_ptr<Session> open_session(const InitOptions& options, int rank, int size);

/// Connects the group of all ranks, and starts the monitor and the intra-op threads, of which there are at most
/// `most_threads` unless the user asks for more. Collective.
Group start_job(const std::shared_ptr<Session>& session, int most_threads);

}  // namespace braid::detail
