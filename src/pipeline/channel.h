#pragma once

#include <braid/comm/group.h>

#include <deque>
#include <utility>

namespace braid::detail {

/// What one stage hands to its neighbour for one microbatch.
struct Message {
  /// Leaves of any dtype, shape and strides, or undefined. `requires_grad` travels with them.
  Tensors tensors;
  /// The microbatch's share of the batch's samples; 0 if not known.
  double share = 0;
};

/// Messages to and from one peer, in order. A header describes each, so shapes are never declared and may change.
class Channel {
 public:
  Channel(Group group, int peer) : group_(std::move(group)), peer_(peer) {}

  /// Does not block.
  void send(const Message& message);
  /// Starts to receive the peer's next message. The call blocks until that message's header is known.
  void post();
  /// Waits for the oldest message that has not been returned yet, which it posts if need be.
  Message receive();
  /// Blocks until the peer has all that was sent.
  void flush() { forget_sent(sent_); }

 private:
  struct Posted {
    Message message;
    Future done;
    int64_t acknowledged = 0;  // How many of this rank's messages the peer had received when it sent this one.
  };

  at::Tensor next_header();
  void forget_sent(int64_t count);

  Group group_;
  int peer_;
  int64_t sent_ = 0;
  int64_t received_ = 0;
  std::deque<Posted> posted_;
  std::deque<Future> sending_;  // The last of the messages sent, which the peer has not yet acknowledged.
};

}  // namespace braid::detail
