#pragma once

#include "data/inputs.h"
#include "data/integers.h"
#include "data/stamped_file.h"

namespace braid::data {

/// Whether a file that begins with `start` is one of llm.c's files of tokens.
bool has_llmc_header(std::string_view start);

/// Finds the tokens in a .bin file that has no index: llm.c's, which has a header, or nanoGPT's, which is bare 16-bit
/// tokens. Throws a UsageError that names a file that is evidently something else.
ArrayLayout parse_bin(const StampedFile& file, Rules rules);

/// Finds the tokens in Megatron's .bin file from its .idx file. Throws a UsageError if the two do not belong together.
ArrayLayout parse_megatron(const StampedFile& file, const StampedFile& index);

}  // namespace braid::data
