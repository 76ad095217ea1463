#pragma once

#include "data/inputs.h"

#include <functional>
#include <string>
#include <string_view>

namespace braid::data {

/// How a text is divided into pieces that can be worked on apart.
struct Cutting {
  /// The length of the next piece, given the text from that piece's start on, or 0 if it needs more text.
  std::function<size_t(std::string_view)> find_cut;
  /// Takes each piece, with how much of the file has been read. The last piece is the rest, which may be empty.
  std::function<void(std::string piece, bool is_last, int64_t position)> take;
  /// The subject of "… is longer than the limit".
  std::string_view piece_name;
};

/// Reads what a TextStream gives of `file` in pieces of about `size` bytes. Throws a BadRecord if no cut is found
/// within 256 MiB, which is no limit under `Rules::Original`.
void read_in_pieces(const std::filesystem::path& file, size_t size, Rules rules, const Cutting& cutting);

}  // namespace braid::data
