#include "support/files.h"

#include <braid/error.h>

#include "support/descriptor.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>

namespace braid::detail {
namespace {

void append_utf8(std::string& text, uint32_t code) {
  constexpr std::array<uint32_t, 4> kLead = {0x00, 0xC0, 0xE0, 0xF0};
  const int tail = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLead.at(tail) | (code >> (6 * tail)));
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3F));
}

}  // namespace

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) {
    const uint32_t first = static_cast<uint8_t>(bytes[at]);
    const uint32_t second = static_cast<uint8_t>(bytes[at + 1]);
    return big_endian ? (first << 8) | second : (second << 8) | first;
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xFC00) == 0xD800 && at + 3 < bytes.size() && (unit(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at) & 0x3FF);
    }
    append_utf8(text, code);
  }
  return text;
}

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
  std::string text = read_file(path, most_mib);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = from_utf16(text, text[0] == '\xFE');
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);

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
