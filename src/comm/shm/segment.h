#pragma once

#include "comm/shm/ring.h"
#include "support/descriptor.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

namespace braid::detail::shm {

/// How a rank hears that one of its rings has moved. Read `count`, look at the rings, and then wait for it to change.
class alignas(kCacheLine) Doorbell {
 public:
  uint32_t count() const { return count_.load(); }
  void ring();

  /// Polls for a moment, and says whether the count has left `seen`.
  bool spin(uint32_t seen) const;

  /// Sleeps until the count leaves `seen`, for at most `patience`.
  void sleep(uint32_t seen, std::chrono::nanoseconds patience);

 private:
  std::atomic<uint32_t> count_;
  std::atomic<uint32_t> sleepers_;
};

/// Collectives and point-to-point transfers have separate rings, so neither holds up the other.
enum class Traffic : uint8_t { Collective, Transfer };

/// A group's shared memory: a doorbell for each rank, and two rings for each ordered pair of ranks.
///
/// It is an anonymous file, which the first rank creates and the others open through /proc. So it has no name to leave
/// behind, and takes no room in /dev/shm. Each rank holds a lock on one byte, which the kernel drops when it dies.
class Segment {
 public:
  /// Opens the segment at `address`, or creates one if that is empty. Throws an Error that says why it cannot.
  Segment(const std::string& address, int rank, int ranks);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  /// Whether this process can share memory with the one that made the segment at `address`.
  static bool can_open(const std::string& address);

  const std::string& address() const { return address_; }

  Doorbell& doorbell(int rank) const;
  Ring ring(Traffic traffic, int from, int to) const;

  /// Whether another rank is alive and has not left.
  bool present(int rank) const;
  void leave() const;

 private:
  size_t capacity(Traffic traffic) const;

  /// The offset of the data of ring number `pair`.
  size_t data_offset(Traffic traffic, size_t pair) const;

  int rank_;
  size_t ranks_;
  std::string address_;
  Descriptor file_;
  Bytes memory_;
};

}  // namespace braid::detail::shm
