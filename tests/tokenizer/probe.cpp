// tokenizer_probe TOKENIZER reads {"texts": [...], "sequences": [[token, ...], ...], "block": bytes} from standard
// input. It prints the tokens of each text, both encoded whole and as it arrives in blocks, the number of cuts that
// this took, and the pieces of text that a DecodeStream gives for each sequence.

#include "tokenizer/tokenizer.h"

#include <nlohmann/json.hpp>

#include <iostream>

namespace {

using braid::TextPart;
using braid::Tokenizer;
using nlohmann::json;

json encoded(const Tokenizer& tokenizer, std::string_view text, size_t block) {
  std::vector<int32_t> whole;
  tokenizer.encode(text, whole);

  std::vector<int32_t> in_parts;
  int cuts = 0;
  const auto part = [&cuts] { return cuts == 0 ? TextPart::First : TextPart::Later; };
  for (size_t arrived = block; arrived < text.size(); arrived += block) {
    const size_t cut = tokenizer.last_safe_cut(text.substr(0, arrived), part());
    if (cut == 0) continue;
    tokenizer.encode(text.substr(0, cut), in_parts, part());
    text.remove_prefix(cut);
    arrived -= cut;
    ++cuts;
  }
  tokenizer.encode(text, in_parts, part());
  return {{"whole", whole}, {"in_parts", in_parts}, {"cuts", cuts}};
}

json decoded(const Tokenizer& tokenizer, const std::vector<int64_t>& tokens) {
  braid::DecodeStream stream(tokenizer);
  json pieces;
  for (const int64_t token : tokens) pieces.push_back(stream.add(token));
  pieces.push_back(stream.finish());
  return pieces;
}

}  // namespace

int main(int argc, char** argv) try {
  const Tokenizer tokenizer(braid::read_tokenizer_files(argc == 2 ? argv[1] : ""));
  const json request = json::parse(std::cin);
  json reply = {{"encoded", json::array()}, {"decoded", json::array()}};
  for (const json& text : request.at("texts"))
    reply["encoded"].push_back(encoded(tokenizer, text.get<std::string>(), request.at("block")));
  for (const json& tokens : request.at("sequences")) reply["decoded"].push_back(decoded(tokenizer, tokens));
  std::cout << reply;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
