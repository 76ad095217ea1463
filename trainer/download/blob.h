#pragma once

#include "download/repository.h"

#include <filesystem>
#include <functional>

namespace braid::download {

/// The number of the file's bytes that are not in `blobs` yet. 0 if its size is unknown.
int64_t bytes_to_download(const RemoteFile& file, const std::filesystem::path& blobs);

/// Downloads the file into `blobs`, unless it is there. The bytes gather in ETAG.incomplete, which a later call
/// continues, and take the blob's name only once their size and hash are right. `on_progress` gets the number of bytes
/// that each write adds. The caller holds the blob's lock.
void download_blob(Repository& repository, const RemoteFile& file, const std::filesystem::path& blobs,
                   const std::function<void(int64_t added)>& on_progress);

}  // namespace braid::download
