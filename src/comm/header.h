#pragma once

#include <braid/comm/types.h>

#include "comm/session.h"

#include <array>
#include <cstdint>
#include <string>

namespace braid::detail {

struct Request;

/// Describes the operation that a rank has called. A header goes ahead of the data, and the receiver compares it with
/// its own.
struct Header {
  Operation operation = Operation::Barrier;
  Reduce reduce = Reduce::Sum;
  int32_t root = 0;
  uint64_t tensors = 0;
  uint64_t bytes = 0;
  /// A hash of the request's tag and rows, of each tensor's length, and in a collective of its dtype.
  uint64_t layout = 0;
  /// The end of the tag's name, and a zero byte.
  std::array<char, 32> subject{};

  /// The header of `request`, which is equal on all ranks that agree. A receive has the header of its send.
  static Header of(const Request& request);
  /// The header of the bytes that pass between two ranks in an all-to-all.
  static Header of_part(uint64_t bytes) { return {.operation = Operation::AllToAll, .tensors = 1, .bytes = bytes}; }

  bool operator==(const Header&) const = default;
  /// Describes the operation for a message: "all_reduce (sum) of 96 bytes in 2 tensors".
  std::string describe() const;

  /// Fails the session unless `theirs`, from member `peer`, equals this. They are for operation `number` of its kind.
  void expect(const Header& theirs, int peer, const Roster& roster, Operation kind, uint64_t number) const;
};

}  // namespace braid::detail
