#pragma once

#include "comm/session.h"
#include "support/place.h"

#include <memory>

namespace braid::detail {

/// Meets the job's other ranks at `place`, and gives the session its `store` and its `address`. From then on a rank
/// listens only at that address: on loopback if all ranks are on one host, and otherwise where the others reach it.
void meet(const Place& place, const std::shared_ptr<Session>& session);

/// The addresses of the interfaces that the options or GLOO_SOCKET_IFNAME name.
std::vector<std::string> named_addresses(const InitOptions& options);

/// Gives the session the addresses at which the other ranks can reach this one, whose store is on `host`. Collective.
void agree_on_addresses(const Roster& job, const std::string& host, const std::vector<std::string>& named);

/// For rank 0 of a job that has no MASTER_PORT: serves a store at `address`, and returns its free port.
int serve_store_at(Session& session, const std::string& address);

/// Like `meet`, for ranks that have been told where rank 0 serves its store. The session's key must be unique.
void meet_at(const std::string& address, int port, const std::shared_ptr<Session>& session);

}  // namespace braid::detail
