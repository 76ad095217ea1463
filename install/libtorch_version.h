#pragma once

// Compares the LibTorch that is loaded with the one that braid was built for. This code runs while the loader is still
// at work, so it uses neither the C++ library nor the C library's streams.

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace braid::install {

/// LibTorch's `aoti_torch_abi_version`. The top three bytes of its result are the parts of the version.
using VersionFunction = uint64_t();

/// Writes one line to standard error, in one piece so that ranks do not mix theirs, and ends the process.
[[noreturn]] inline void refuse(std::initializer_list<std::string_view> parts) {
  char line[4096] = "braid: ";
  size_t size = std::string_view(line).size();
  for (const std::string_view part : parts) {
    for (size_t i = 0; i < part.size() && size + 1 < sizeof(line); ++i) line[size++] = part[i];
  }
  line[size++] = '\n';
  syscall(SYS_write, STDERR_FILENO, line, size);
  _exit(2);
}

/// Refuses to go on with a LibTorch of another version. In the message, `where` names that LibTorch, and
/// `setting` the variable by which the user can choose another.
inline void expect_version(VersionFunction* version, std::string_view where, std::string_view setting) {
  char digits[12];
  std::string_view found = "older than 2.11";
  if (version != nullptr) {
    size_t size = 0;
    for (const int shift : {56, 48, 40}) {
      const unsigned part = (version() >> shift) & 0xFF;
      for (unsigned unit = 100; unit > 0; unit /= 10) {
        if (part >= unit || unit == 1) digits[size++] = static_cast<char>('0' + (part / unit % 10));
      }
      digits[size++] = '.';
    }
    found = {digits, size - 1};
  }
  if (found == BRAID_LIBTORCH) return;
  // NOLINTNEXTLINE(bugprone-suspicious-missing-comma)
  refuse({"this braid was built for LibTorch " BRAID_LIBTORCH ", but ", where, " is ", found,
          ". Use LibTorch " BRAID_LIBTORCH " (`pip install torch==" BRAID_LIBTORCH "`, or ", setting,
          "), or " BRAID_REINSTALL});
}

}  // namespace braid::install
