#pragma once

// This header and gpus.h declare all that braid needs of CUDA itself. backend.cpp defines both, and absent.cpp stands
// in where braid is built without CUDA.

#include <braid/comm/gpus.h>

#include "comm/session.h"

#include <string>

namespace braid::detail {

/// NCCL connects the ranks at the first operation, through the session's store under `key`.
BackendPointer make_nccl_backend(const Roster& roster, const std::string& key);

}  // namespace braid::detail
