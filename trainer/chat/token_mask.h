#pragma once

#include "chat/turns.h"

namespace braid::chat {

/// For each of the `tokens` of `text`: 1 if it holds any byte of the `ranges`, which are in order and do not overlap.
std::vector<uint8_t> token_mask(const Tokenizer& tokenizer, std::string_view text, const std::vector<int32_t>& tokens,
                                const std::vector<ByteRange>& ranges);

}  // namespace braid::chat
