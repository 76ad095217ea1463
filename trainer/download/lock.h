#pragma once

#include "download/cache.h"
#include "support/descriptor.h"

#include <functional>

namespace braid::download {

/// Returns a descriptor that holds the model's lock of that name, until it is closed or the process ends. The lock is a
/// `flock`, as huggingface_hub's are. On a file system without locks the call returns at once.
///
/// It waits while the holder keeps adding to the model's blobs, and calls `on_long_wait` once after a second. Throws an
/// Error if the holder has added nothing for 30 download timeouts.
detail::Descriptor take_lock(const ModelCache& cache, const std::string& name,
                             const std::function<void()>& on_long_wait);

}  // namespace braid::download
