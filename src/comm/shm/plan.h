#pragma once

#include "comm/shm/ring.h"
#include "comm/transport.h"

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace braid::detail::shm {

/// What passes between this rank and one peer in a step, in one direction: a header, and then runs of bytes.
struct Stream {
  int peer = 0;
  Header header;
  std::vector<Bytes> runs;

  bool header_passed = false;
  size_t run = 0;
  size_t offset = 0;

  bool done() const { return header_passed && run == runs.size(); }
  Bytes rest() const { return runs[run].subspan(offset); }
};

/// This rank's own term of a reduction.
struct Term {
  const std::byte* data;
  at::ScalarType type;
};

/// One round of an operation, in which a rank sends to its peers and receives from them.
struct Step {
  std::vector<Stream> outgoing;
  std::vector<Stream> incoming;

  /// If there are terms, the step is a reduction. All incoming streams then have the same runs, and run i receives the
  /// reduction of term i and every peer's data.
  std::vector<Term> terms;

  /// Whether the reduction overwrites the runs that are being sent, and so must stay behind the outgoing streams.
  bool in_place = false;

  /// Whether the step sends what the one before it receives.
  bool follows = false;

  /// The data that stays on this rank, as destination and source.
  std::vector<std::pair<Bytes, const std::byte*>> copies;
};

/// The steps that carry out `request` on one of `ranks` ranks. They point into its tensors, and hold no empty runs.
std::vector<Step> plan(const Request& request, int rank, int ranks);

}  // namespace braid::detail::shm
