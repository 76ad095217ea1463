#pragma once

#include <braid/error.h>

#include "download/cache.h"
#include "download/fetch.h"

namespace braid::download {

/// The hub cannot be asked, or has no model of that name. The name may as well be a mistyped path.
class Unavailable : public UsageError {
 public:
  using UsageError::UsageError;
};

/// Whether a hub that fails to answer the first request is waited for.
enum class Patience : uint8_t { Brief, Full };

/// Downloads the files of `request` that `cache` lacks, and returns the commit that they belong to. One process at a
/// time downloads a model, and the others wait. Throws as `fetch` does.
std::string download_files(const Request& request, const ModelCache& cache, Patience patience);

}  // namespace braid::download
