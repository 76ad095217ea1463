#pragma once

#include <braid/comm/session.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <string>

namespace braid::detail {

/// Connects the ranks of `roster` with Gloo, through the session's store under `key`.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key);

}  // namespace braid::detail
