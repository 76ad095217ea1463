#pragma once

#include <braid/comm/group.h>

#include "comm/session.h"
#include "comm/transport.h"

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace braid::detail {

/// What the copies of a group of two or more ranks share.
struct Connection {
  Roster roster;
  Backend backend = Backend::Auto;
  std::shared_ptr<Transport> transport;
  /// The transport of tensors on the GPU. If it is null, such tensors are copied through the host.
  std::shared_ptr<Transport> device_transport;
  std::shared_ptr<Record::GroupLog> group_log;

  /// The group's own prefix in the session's store, and how many groups and tags have been made from it.
  std::string key;
  mutable int splits = 0;
  mutable int tags = 0;
};

/// Trades one text among a new group's members, and returns them all in rank order.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

/// Makes the group of `roster`. Every caller makes the same number of exchanges, whatever the size and backend of its
/// group, so sibling groups can share a collective of their parent.
Group connect(const Roster& roster, const std::string& key, const Exchange& exchange);

/// Makes the group of all the ranks of a session, which meet in its store.
Group join(const std::shared_ptr<Session>& session);

}  // namespace braid::detail
