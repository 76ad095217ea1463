// The bytes of the tokens, joined, are usually the text. Otherwise the tokenizer has normalised the text, or added or
// dropped white space. A place in the text is then found again by counting the other bytes before it, as the tokenizer
// writes them: that count does not depend on where a text is cut.

#include "chat/token_mask.h"

#include "tokenizer/unicode.h"

#include <algorithm>

namespace braid::chat {
namespace {

constexpr std::string_view kSpaces = " \t\n\v\f\r";

bool is_visible(char byte) { return kSpaces.find(byte) == std::string_view::npos; }

size_t visible_bytes(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> tokens;
  tokenizer.encode(text, tokens);
  size_t count = 0;
  for (const int32_t token : tokens) count += std::ranges::count_if(tokenizer.bytes_of(token), is_visible);
  return count;
}

/// The number of visible bytes before each of the `places`, of which the last is the text's end.
std::vector<size_t> visible_counts(const Tokenizer& tokenizer, std::string_view text, const std::vector<size_t>& places,
                                   size_t total) {
  std::vector<size_t> counts;
  size_t from = 0;
  for (const size_t place : places) {
    counts.push_back((counts.empty() ? 0 : counts.back()) + visible_bytes(tokenizer, text.substr(from, place - from)));
    from = place;
  }
  if (counts.back() == total) return counts;
  // Characters have merged across a place, as an accent does with its letter.
  for (size_t index = 0; index < places.size(); ++index)
    counts[index] = std::min(visible_bytes(tokenizer, text.substr(0, places[index])), total);
  return counts;
}

/// Moves each of the `places` from `text` to `joined`.
void move_places(const Tokenizer& tokenizer, std::string_view text, std::string_view joined,
                 std::vector<size_t>& places) {
  for (size_t& place : places) {
    while (place > 0 && place < text.size() && detail::is_inside_character(text[place])) --place;
  }
  places.push_back(text.size());
  const std::vector<size_t> counts = visible_counts(tokenizer, text, places, std::ranges::count_if(joined, is_visible));
  places.pop_back();
  // SentencePiece's tokenizers take their own sign for a space as a space.
  constexpr std::string_view kSpaceSign = "\u2581";
  const bool has_space_sign = visible_bytes(tokenizer, kSpaceSign) == 0;
  const auto is_space_at = [&](size_t place) {
    return place < text.size() &&
           (!is_visible(text[place]) || (has_space_sign && text.substr(place).starts_with(kSpaceSign)));
  };
  size_t at = 0;
  size_t seen = 0;
  for (size_t index = 0; index < places.size(); ++index) {
    while (seen < counts[index]) seen += is_visible(joined[at++]) ? 1 : 0;
    // Within white space, the place keeps its distance from the next word.
    size_t& place = places[index];
    const size_t spaces = std::min(joined.find_first_not_of(kSpaces, at), joined.size()) - at;
    size_t ahead = 0;
    for (size_t next = place; is_space_at(next); next = jinja::next_character(text, next)) ++ahead;
    const bool follows_space = place > 0 && is_space_at(jinja::previous_character(text, place));
    place = follows_space ? at + spaces - std::min(spaces, ahead) : at;
  }
}

}  // namespace

std::vector<uint8_t> token_mask(const Tokenizer& tokenizer, std::string_view text, const std::vector<int32_t>& tokens,
                                const std::vector<ByteRange>& ranges) {
  std::vector<size_t> places;
  for (const ByteRange& range : ranges) places.insert(places.end(), {range.begin, range.end});
  std::string joined;
  joined.reserve(text.size());
  for (const int32_t token : tokens) joined += tokenizer.bytes_of(token);
  if (joined != text) move_places(tokenizer, text, joined, places);

  std::vector<uint8_t> mask;
  size_t begin = 0;
  size_t range = 0;
  for (const int32_t token : tokens) {
    const size_t end = begin + tokenizer.bytes_of(token).size();
    while (range < places.size() && places[range + 1] <= std::max(begin, places[range])) range += 2;
    mask.push_back(range < places.size() && places[range] < end ? 1 : 0);
    begin = end;
  }
  return mask;
}

}  // namespace braid::chat
