#pragma once

#include "comm/c10d/calls.h"
#include "comm/session.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <string>

namespace braid::detail {

/// Connects the ranks of `roster` with Gloo, through the session's store under `key`. A group of more than the
/// session's `most_eager_ranks` only writes this rank's address to `lazy_store`, which must have the others' by its
/// first operation.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key,
                                                    const c10::intrusive_ptr<c10d::Store>& lazy_store);

/// `start_calls` for a Gloo backend, which any thread may call.
std::vector<Call> start_gloo_calls(c10d::Backend& backend, const Request& request);

}  // namespace braid::detail
