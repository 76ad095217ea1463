#pragma once

#include "comm/transport.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <vector>

namespace braid::detail {

/// An operation that a c10d backend is working on, and what is left to do when it ends.
struct Call {
  c10::intrusive_ptr<c10d::Work> work;
  std::function<void()> unpack;
  at::Tensor input;  ///< The packed input, which must outlive the wait for `work`.
};

/// Starts the calls that carry out `request`: one for each dtype of a reduction, one for each rank of an uneven
/// all-gather, and otherwise one, on packed bytes. There are none when there is nothing to move, as in a barrier.
std::vector<Call> start_calls(c10d::Backend& backend, const Request& request);

}  // namespace braid::detail
