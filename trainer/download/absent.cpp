// What stands in for the downloads in a build without libcurl.

#include "download/download.h"

namespace braid::download {

std::string download_files(const Request& request, const ModelCache& /*cache*/, Patience /*patience*/) {
  throw Unavailable(
      "this braid was built without libcurl, so it downloads nothing; fill the cache with: hf download {}",
      request.name);
}

}  // namespace braid::download
