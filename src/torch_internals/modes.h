#pragma once

// Thread-local state of LibTorch's dispatcher and autograd engine, for which LibTorch promises no stable interface.

#include <ATen/TracerMode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/graph_task.h>

namespace braid::detail {

/// While the guard exists, no tracer sees the operators that its thread calls.
using NoTracingGuard = at::tracer::impl::NoTracerDispatchMode;

/// While the guard exists, autocast is off on its thread, for every device.
class NoAutocastGuard {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset};
};

/// Makes each later backward of this thread run on the thread itself, and not on the engine's thread for a GPU.
inline void run_backward_on_this_thread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }

/// Whether the running backward has `retain_graph` set, so that its nodes may run again.
inline bool backward_retains_graph() { return torch::autograd::get_current_graph_task_keep_graph(); }

}  // namespace braid::detail
