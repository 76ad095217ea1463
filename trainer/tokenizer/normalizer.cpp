#include "tokenizer/normalizer.h"

#include "tokenizer/definition.h"
#include "tokenizer/unicode.h"

#include <map>

namespace braid::detail {
namespace {

Piece stripped(const Piece& piece, bool left, bool right) {
  size_t start = 0;
  size_t end = piece.text.size();
  const auto rest = [&] { return piece.text.substr(start, end - start); };
  while (left && !piece.continues && is_white_space(first_character(rest()).code))
    start += first_character(rest()).bytes;
  while (right && is_white_space(last_character(rest()).code)) end -= last_character(rest()).bytes;
  return piece.slice(start, end);
}

}  // namespace

Normalizer::Normalizer(const std::vector<nlohmann::json>& steps) {
  for (const nlohmann::json& step : steps) steps_.push_back(make_step(step));
}

Normalizer::Step Normalizer::make_step(const nlohmann::json& step) {
  const std::map<std::string, NormalForm> forms = {
      {"NFC", NormalForm::Nfc}, {"NFD", NormalForm::Nfd}, {"NFKC", NormalForm::Nfkc}, {"NFKD", NormalForm::Nfkd}};
  const std::string type = step.at("type");
  if (forms.contains(type)) {
    return [form = forms.at(type)](EditedPiece& piece) {
      piece.transform([form](std::string_view text) { return in_normal_form(text, form); });
    };
  }
  if (type == "Lowercase") return [](EditedPiece& piece) { piece.transform(in_lower_case); };
  if (type == "Prepend")
    return [prefix = step.at("prepend").get<std::string>()](EditedPiece& piece) { piece.prepend(prefix); };
  if (type == "Replace") {
    const Pattern pattern = Pattern::of_step(step);
    const std::string content = step.at("content");
    is_local_ &= pattern.matches_characters() && !content.empty();
    return [pattern, content](EditedPiece& piece) { piece.replace(pattern, content); };
  }
  if (type == "Strip") {
    is_local_ = false;
    return [left = step.at("strip_left").get<bool>(), right = step.at("strip_right").get<bool>()](EditedPiece& piece) {
      piece = EditedPiece(stripped(piece.view(), left, right));
    };
  }
  refuse_choice("normalizer", type, "NFC, NFD, NFKC, NFKD, Lowercase, Prepend, Replace and Strip");
}

EditedPiece Normalizer::apply(const Piece& piece) const {
  EditedPiece result(piece);
  for (const Step& step : steps_) step(result);
  return result;
}

}  // namespace braid::detail
