#include "data/pieces.h"

#include "data/records.h"
#include "data/stream.h"

#include <algorithm>

namespace braid::data {

void read_in_pieces(const std::filesystem::path& file, size_t size, Rules rules, const Cutting& cutting) {
  constexpr size_t kLongestPiece = 256 << 20;
  constexpr size_t kSmallestBlock = 4096;
  const size_t longest = rules == Rules::Original ? SIZE_MAX : kLongestPiece;
  std::error_code reported_by_reading;
  TextStream stream(file, std::clamp<uintmax_t>(file_size(file, reported_by_reading), kSmallestBlock, size));
  std::string text;
  // Text without a cut is searched again only when it has doubled.
  for (size_t searched = 0; stream.read(text);) {
    if (text.size() < std::max(2 * searched, size) && text.size() <= longest) continue;
    if (const size_t cut = cutting.find_cut(text); cut > 0) {
      std::string piece = std::exchange(text, text.substr(cut));
      piece.resize(cut);
      cutting.take(std::move(piece), /*is_last=*/false, stream.position());
    }
    searched = text.size();
    if (searched > longest)
      throw BadRecord("{} is longer than the limit of {} MiB; divide it", cutting.piece_name, longest >> 20);
  }
  cutting.take(std::move(text), /*is_last=*/true, stream.position());
}

}  // namespace braid::data
