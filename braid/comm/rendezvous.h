#pragma once

#include <braid/comm/session.h>

#include <string>
#include <vector>

namespace braid::detail {

/// Connects to the job's TCPStore, after starting it if `serve` is set. On a loopback address it listens only there.
c10::intrusive_ptr<c10d::Store> open_store(Session& session, const std::string& host, int port, bool serve);

/// Throws a UsageError if another process has this rank, or is in a job of another size.
void claim_rank(Session& session);

/// Trades one text among the ranks of `roster` through the store, under a `key` that is used only once.
std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text);

/// The first line of an error from LibTorch, without the source location and the stack that come with it.
std::string plain_message(const std::exception& error);

}  // namespace braid::detail
