#include "support/mapped_file.h"

#include <braid/error.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace braid::detail {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (!error && size_ > 0) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* data = file < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) error.assign(errno, std::generic_category());
    if (file >= 0) close(file);
    data_ = static_cast<char*>(data);
  }
  if (error) throw UsageError("cannot read '{}': {}", path.string(), error.message());
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace braid::detail
