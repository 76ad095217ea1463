#pragma once

// c10d's backend for NCCL, in the form that braid relies on: it connects the group at the first collective, and gives
// each pair of ranks a communicator of their own at their first transfer. LibTorch 2.16 has replaced the class that did
// so by default.

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace braid::detail {

using NcclBackend = c10d::ProcessGroupNCCL;

inline auto nccl_options() { return NcclBackend::Options::create(); }

}  // namespace braid::detail

#else

#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCLLazy.hpp>

namespace braid::detail {

using NcclBackend = c10d::nccl2::ProcessGroupNCCLLazy;

inline auto nccl_options() {
  auto options = c10d::nccl2::ProcessGroupNCCL::Options::create();
  options->lazy_init = true;
  return options;
}

}  // namespace braid::detail

#endif
