#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace braid::detail {

/// The dispatch key of the tracer. It lies above autograd and autocast, and LibTorch registers nothing for it.
inline constexpr c10::DispatchKey kTracerKey = c10::DispatchKey::DeferredInit;

/// Whether this thread's operators are being recorded, and so read no parameter.
inline bool tracing() { return c10::impl::tls_is_dispatch_key_included(kTracerKey); }

}  // namespace braid::detail
