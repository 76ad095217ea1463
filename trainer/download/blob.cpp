#include "download/blob.h"

#include "download/retry.h"
#include "support/durable.h"

#include <fmt/ranges.h>

#include <openssl/evp.h>

#include <algorithm>
#include <vector>

namespace braid::download {
namespace {

namespace fs = std::filesystem;

fs::path part_of(const RemoteFile& file, const fs::path& blobs) { return blobs / (file.etag + ".incomplete"); }

bool is_in(const RemoteFile& file, const fs::path& blobs) {
  std::error_code absent;
  const uintmax_t size = file_size(blobs / file.etag, absent);
  return !absent && std::cmp_equal(size, file.size.value_or(size));
}

/// The first bytes of a blob. Each write names its place, so two processes that a file system fails to lock out of each
/// other still write the same bytes to the same places.
class Part {
 public:
  explicit Part(fs::path path)
      : path_(std::move(path)), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666)) {
    check(static_cast<bool>(file_));
    size_ = lseek(file_.get(), 0, SEEK_END);
  }

  int64_t size() const { return size_; }

  void write(int64_t offset, std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(file_.get(), bytes.data(), bytes.size(), offset);
      check(written > 0);
      bytes.remove_prefix(written);
      offset += written;
      size_ = std::max(size_, offset);
    }
  }

  /// Whether `etag` is the SHA-256 of the bytes on the disk, their git blob SHA-1, or their plain SHA-1.
  bool has_hash(const std::string& etag) const {
    if (is_hexadecimal(etag, 64)) return hash(EVP_sha256()) == etag;
    return hash(EVP_sha1(), fmt::format("blob {}{}", size_, '\0')) == etag || hash(EVP_sha1()) == etag;
  }

  /// The hash of `header` followed by the bytes on the disk.
  std::string hash(const EVP_MD* algorithm, std::string_view header = "") const {
    const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
    if (EVP_DigestInit(context.get(), algorithm) != 1) throw Error("OpenSSL failed to start");
    EVP_DigestUpdate(context.get(), header.data(), header.size());
    std::vector<char> block(1 << 20);
    for (int64_t offset = 0, count = 1; count > 0; offset += count) {
      count = pread(file_.get(), block.data(), block.size(), offset);
      if (count < 0) throw Error("cannot read '{}': {}", path_.string(), detail::system_reason());
      EVP_DigestUpdate(context.get(), block.data(), count);
    }
    std::vector<uint8_t> digest(EVP_MD_CTX_size(context.get()));
    EVP_DigestFinal(context.get(), digest.data(), nullptr);
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

  void keep_as(const fs::path& blob) const {
    check(fsync(file_.get()) == 0);
    if (std::error_code absent; exists(path_, absent) || !exists(blob, absent)) detail::rename_durably(path_, blob);
  }

  void discard() const { unlink(path_.c_str()); }

 private:
  void check(bool succeeded) const {
    if (succeeded) return;
    throw Error("cannot write '{}': {}. Make room there, or set HF_HUB_CACHE to another folder", path_.string(),
                detail::system_reason());
  }

  fs::path path_;
  detail::Descriptor file_;
  int64_t size_ = 0;
};

/// The server has sent bytes that cannot be the file's.
struct WrongBytes : std::exception {};

/// Makes one request for the rest of the file.
void extend(Part& part, Repository& repository, const RemoteFile& file,
            const std::function<void(int64_t)>& on_progress) {
  const int64_t offset = part.size();
  std::optional<int64_t> position;
  const bool has_more = repository.read(file.path, offset, [&](const Response& response, std::string_view bytes) {
    // A server that ignores the range sends the file from its start.
    if (!position) position = response.status == 206 ? response.number("content-range", "bytes ").value_or(offset) : 0;
    const int64_t before = part.size();
    if (*position > before || *position + std::ssize(bytes) > file.size.value_or(INT64_MAX)) throw WrongBytes();
    part.write(*position, bytes);
    *position += std::ssize(bytes);
    on_progress(part.size() - before);
  });
  if (has_more && part.size() < file.size.value_or(0))
    throw TransientError(fmt::format("the server sent only {} of {} bytes", part.size(), *file.size));
}

/// Extends the part to the end of the file. Returns whether it then has the file's size and hash.
bool complete(Part& part, Repository& repository, const RemoteFile& file,
              const std::function<void(int64_t)>& on_progress) {
  for (Retries retries; part.size() < file.size.value_or(INT64_MAX);) {
    const int64_t before = part.size();
    try {
      extend(part, repository, file, on_progress);
      break;
    } catch (const WrongBytes&) {
      return false;
    } catch (const TransientError& failure) {
      if (part.size() > before) {
        retries.reset();
      } else if (!retries.wait_after(failure)) {
        throw Error("the download of {} failed: {}. The same command resumes it", file.path, failure.what());
      }
    }
  }
  return part.size() == file.size.value_or(part.size()) && (!file.has_hash() || part.has_hash(file.etag));
}

}  // namespace

int64_t bytes_to_download(const RemoteFile& file, const fs::path& blobs) {
  if (!file.size || is_in(file, blobs)) return 0;
  std::error_code absent;
  const auto done = static_cast<int64_t>(file_size(part_of(file, blobs), absent));
  return absent || done > *file.size ? *file.size : *file.size - done;
}

void download_blob(Repository& repository, const RemoteFile& file, const fs::path& blobs,
                   const std::function<void(int64_t added)>& on_progress) {
  if (is_in(file, blobs)) return;
  // The fault may lie in the part that an earlier command has left, so wrong bytes get a second try.
  for (int attempt = 0; attempt < 2; ++attempt) {
    Part part(part_of(file, blobs));
    if (complete(part, repository, file, on_progress)) return part.keep_as(blobs / file.etag);
    part.discard();
  }
  throw Error(
      "{} arrived corrupt twice: its size or hash is not the one that the hub gives, so it was not kept. Check the "
      "proxy and HF_ENDPOINT, and try again",
      file.path);
}

}  // namespace braid::download
