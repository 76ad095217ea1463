#include "support/files.h"

#include <braid/error.h>

#include "support/descriptor.h"
#include "support/unicode.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>

namespace braid::detail {

std::string read_file(const std::filesystem::path& path, size_t most_mib) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  std::error_code unknown;
  const uintmax_t size = file_size(path, unknown);
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    if (std::max<uintmax_t>(unknown ? 0 : size, bytes.size() + file.gcount()) > most_mib << 20) {
      throw UsageError("'{}' is larger than {}, which no file of its kind is", path.string(),
                       most_mib % 1024 == 0 ? fmt::format("{} GiB", most_mib / 1024) : fmt::format("{} MiB", most_mib));
    }
    bytes.append(block.data(), file.gcount());
  }
  if (!file.eof()) throw UsageError("cannot read '{}': {}", path.string(), system_reason());
  return bytes;
}

std::string read_text(const std::filesystem::path& path, size_t most_mib) {
  const std::string text = decode_text(read_file(path, most_mib));
  std::string lines;
  lines.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r') {
      lines += text[i];
    } else if (text[i + 1] != '\n') {
      lines += '\n';
    }
  }
  return lines;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!file) throw UsageError("cannot write '{}': {}", path.string(), system_reason());
  if (file << bytes << std::flush) file.close();  // NFS may report a full disk only here.
  if (!file) throw Error("writing '{}' failed: {}", path.string(), system_reason());
}

}  // namespace braid::detail
