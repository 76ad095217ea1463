#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace braid::test {

/// Gives the rest of `input` to the parser that its first byte picks: safetensors, npy, manifest, tokenizer, schedule
/// CSV, record, chat template or chat. Returns whether that took it. A refusal must be a UsageError; any other
/// exception passes through.
bool parse_anything(std::string_view input);

/// An input that each takes.
std::vector<std::string> valid_inputs();

}  // namespace braid::test
