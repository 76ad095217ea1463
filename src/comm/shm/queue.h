#pragma once

#include "comm/session.h"
#include "comm/shm/plan.h"
#include "comm/shm/segment.h"

#include <deque>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail::shm {

/// Operations that share rings, and so end in the order in which they began: a group's collectives, or the transfers
/// to or from one peer. No call blocks: each moves a bounded amount of data, and says whether it did anything.
class Queue {
 public:
  Queue(const Roster& roster, const Segment& segment, Traffic traffic)
      : roster_(roster), segment_(segment), traffic_(traffic) {}

  /// Adds an operation, and returns its number. They count from 1.
  uint64_t add(Request request);
  uint64_t added() const { return added_; }
  uint64_t ended() const { return ended_; }
  bool empty() const { return entries_.empty(); }
  void clear() { entries_.clear(); }

  /// Writes to the rings. It runs ahead of `receive`, so that a peer can finish without waiting for this rank.
  bool send();

  /// Reads for the oldest operation, and ends it if it is complete. Throws if a peer is in a different operation.
  bool receive();

  /// The oldest operation, for messages, and the peers without which it cannot progress.
  std::string describe() const;
  std::vector<int> awaited() const;

 private:
  struct Entry {
    Step step;

    /// Held by an operation's last step only.
    std::optional<Request> request;
    Operation operation;
  };

  Ring ring_to(const Stream& stream) const { return segment_.ring(traffic_, roster_.rank, stream.peer); }
  Ring ring_from(const Stream& stream) const { return segment_.ring(traffic_, stream.peer, roster_.rank); }

  bool write(Stream& stream) const;
  bool read_header(Stream& stream) const;
  bool read(Stream& stream) const;
  bool reduce(Step& step);

  const Roster& roster_;
  const Segment& segment_;
  Traffic traffic_;
  std::deque<Entry> entries_;

  /// How many of the oldest entries have nothing left to send.
  size_t sent_ = 0;
  uint64_t added_ = 0;
  uint64_t ended_ = 0;
  std::vector<const std::byte*> sources_;
};

}  // namespace braid::detail::shm
