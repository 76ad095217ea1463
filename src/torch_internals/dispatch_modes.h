#pragma once

// The dispatch keys with which braid intercepts LibTorch's operators, and the thread's switches for them. LibTorch
// registers nothing for these keys, and each lies above autograd and autocast.

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/utils/schema_info.h>

namespace braid::detail {

/// On while the tracer records a forward.
inline constexpr c10::DispatchKey kTracerKey = c10::DispatchKey::DeferredInit;
/// On while a stage or the loss function of a pipeline runs, if its loss is a mean, and while a context-parallel layer
/// runs.
inline constexpr c10::DispatchKey kModeKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
/// Carried by a gradient that is only one rank's part of the model's.
inline constexpr c10::DispatchKey kPartialGradientKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
/// Carried by a weight that has a LoRA adapter, and by the running mean of a synchronised batch norm. Unlike the keys
/// above, this key stays on a tensor through `set_data`, and no view or copy inherits it. LibTorch's own kernel for the
/// key only passes each call on.
inline constexpr c10::DispatchKey kMarkedTensorKey = c10::DispatchKey::PythonTLSSnapshot;

/// The keys that a thread has switched on and off, and scopes that change them.
using DispatchModes = c10::impl::LocalDispatchKeySet;
using WithDispatchModes = c10::impl::ForceDispatchKeyGuard;
using WithDispatchKey = c10::impl::IncludeDispatchKeyGuard;
using WithoutDispatchKey = c10::impl::ExcludeDispatchKeyGuard;

/// Says which arguments an operator changes, for a mode that intercepts the operator.
using SchemaInfo = torch::utils::SchemaInfo;

inline DispatchModes dispatch_modes() { return c10::impl::tls_local_dispatch_key_set(); }

/// Whether the tracer is recording this thread's operators, which then read no parameter.
inline bool tracing() { return c10::impl::tls_is_dispatch_key_included(kTracerKey); }

}  // namespace braid::detail
