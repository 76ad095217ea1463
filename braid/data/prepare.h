#pragma once

#include <braid/data/inputs.h>
#include <braid/tokenizer/tokenizer.h>

#include <cstdint>
#include <string>
#include <vector>

namespace braid::data {

/// The fields of a line of JSON Lines: a text, or a prompt and its completion.
struct JsonFields {
  std::string text = "text";
  std::string prompt = "prompt";
  std::string completion = "completion";
};

struct Prepared {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t prompt_tokens = 0;  ///< Those that the mask keeps out of the loss.
};

/// Turns text and JSON Lines into a .npy file of tokens, in memory that does not grow with them, and shows its progress
/// on a terminal. A text file is one document, and so is a line of JSON Lines. The tokenizer's end of text, or else a
/// line end, follows each line; the former also lies between text files.
///
/// Throws a UsageError with the file and line of what it cannot take, and then leaves `output` as it was.
Prepared prepare(const std::vector<Input>& inputs, const Tokenizer& tokenizer, const JsonFields& fields,
                 const std::filesystem::path& output);

}  // namespace braid::data
