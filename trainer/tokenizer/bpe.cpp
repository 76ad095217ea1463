#include "tokenizer/bpe.h"

#include <braid/error.h>

#include "tokenizer/definition.h"
#include "tokenizer/unicode.h"

#include <algorithm>
#include <queue>

namespace braid::detail {
namespace {

constexpr int32_t kNone = -1;
constexpr int kJunctionBits = 22;
/// The tables have a row for each number up to the largest, so a tiny file could otherwise take gigabytes.
constexpr int64_t kMostUnusedNumbers = 1 << 18;

uint64_t pair_key(uint32_t left, uint32_t right) { return (uint64_t{left} << 32) | right; }

/// A setting of the model, which is off if it is null or absent.
template <typename Value>
std::optional<Value> model_setting(const nlohmann::json& model, const char* key) {
  return model.contains(key) && !model[key].is_null() ? std::optional(model[key].get<Value>()) : std::nullopt;
}

/// The two spellings of a merge, which is a pair of them, or a string with a space between them.
std::pair<std::string_view, std::string_view> sides_of(const nlohmann::json& merge) {
  if (!merge.is_string()) return {merge.at(0).get_ref<const std::string&>(), merge.at(1).get_ref<const std::string&>()};
  const std::string_view both = merge.get_ref<const std::string&>();
  const size_t space = both.find(' ');
  if (space == std::string_view::npos) throw UsageError("its merge {} is not two tokens and a space", merge.dump());
  return {both.substr(0, space), both.substr(space + 1)};
}

}  // namespace

Bpe::Bpe(const nlohmann::json& model, bool takes_bytes)
    : takes_bytes_(takes_bytes),
      prefix_(model_setting<std::string>(model, "continuing_subword_prefix").value_or("")),
      suffix_(model_setting<std::string>(model, "end_of_word_suffix").value_or("")),
      unknown_(model_setting<std::string>(model, "unk_token")),
      fuses_unknown_(model_setting<bool>(model, "fuse_unk").value_or(false)),
      ignores_merges_(model_setting<bool>(model, "ignore_merges").value_or(false)),
      is_local_(prefix_.empty() && suffix_.empty() && !ignores_merges_) {
  tables_->junctions.resize(size_t{1} << kJunctionBits);
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "of another kind");
  if (type != "BPE") refuse_choice("model", type, "BPE");
  if (const double dropout = model_setting<double>(model, "dropout").value_or(0); dropout != 0)
    throw UsageError("its model has dropout = {}, and braid has only BPE without dropout", dropout);
  read_vocabulary(model.at("vocab"));
  read_merges(model.at("merges"));
  if (model_setting<bool>(model, "byte_fallback").value_or(false)) read_fallback();
}

void Bpe::read_vocabulary(const nlohmann::json& vocabulary) {
  const bool has_affixes = !prefix_.empty() || !suffix_.empty();
  bool shares_numbers = false;
  tables_->numbers.reserve(vocabulary.size());
  for (const auto& [spelling, number] : vocabulary.get_ref<const nlohmann::json::object_t&>()) {
    const int32_t token = tables_->numbers[spelling] = token_number(number);
    if (token >= std::ssize(vocabulary) + kMostUnusedNumbers) {
      throw UsageError("its vocabulary of {} tokens gives '{}' the number {}, and may leave only {} numbers unused",
                       vocabulary.size(), spelling, token, kMostUnusedNumbers);
    }
    tables_->spellings.resize(std::max<size_t>(tables_->spellings.size(), token + 1));
    shares_numbers |= !std::exchange(tables_->spellings[token], spelling).empty();

    const Character first = first_character(spelling);
    if (has_affixes || spelling.empty() || first.bytes != spelling.size()) continue;
    const std::optional<std::string> byte = takes_bytes_ ? spelled_bytes(spelling) : std::nullopt;
    if (takes_bytes_ && !byte) continue;
    const size_t code = byte ? static_cast<uint8_t>(byte->front()) : first.code;
    tables_->symbols.resize(std::max(tables_->symbols.size(), code + 1), kNone);
    tables_->symbols[code] = token;
  }
  // Where a merged token need not keep the ends of its two sides, all tokens get the same ends, and a word is one run.
  tables_->ends.resize(tables_->spellings.size());
  if (has_affixes || shares_numbers) return;
  std::ranges::transform(tables_->spellings, tables_->ends.begin(), [](const std::string& spelling) {
    return Ends{static_cast<uint32_t>(first_character(spelling).code),
                static_cast<uint32_t>(last_character(spelling).code)};
  });
}

void Bpe::read_merges(const nlohmann::json& merges) {
  const auto number_of = [this](std::string_view spelling) {
    const int32_t token = find(spelling);
    if (token == kNone) throw UsageError("its merges use '{}', which is not in its vocabulary", spelling);
    return token;
  };
  tables_->merges.reserve(merges.size());
  for (int32_t rank = 0; const nlohmann::json& merge : merges) {
    const auto [first, second] = sides_of(merge);
    if (merge.is_string() && first.starts_with("#version")) continue;
    const int32_t left = number_of(first);
    const int32_t right = number_of(second);
    const int32_t result = number_of(std::string(first).append(second.substr(std::min(prefix_.size(), second.size()))));
    tables_->merges[pair_key(left, right)] = {rank++, result};
    tables_->junctions[junction(left, right)] = true;
  }
}

void Bpe::read_fallback() {
  for (int code = 0; code < 256; ++code) {
    const auto byte = static_cast<char>(code);
    tables_->fallback.push_back(find(spell_fallback(byte)));
    // An unknown character's token waits behind any number of fallback tokens.
    const bool may_be_unknown = tables_->fallback.back() == kNone && find(std::string(1, byte)) == kNone;
    is_local_ &= !(may_be_unknown && unknown_);
  }
}

int32_t Bpe::find(std::string_view spelling) const {
  const auto found = tables_->numbers.find(spelling);
  return found == tables_->numbers.end() ? kNone : found->second;
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto found = tables_->merges.find(pair_key(left, right));
  return found == tables_->merges.end() ? nullptr : &found->second;
}

// Two pairs of characters that share a hash only make a run longer than it need be.
size_t Bpe::junction(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return (pair_key(tables_->ends[left].last, tables_->ends[right].first) * kGoldenRatio) >> (64 - kJunctionBits);
}

bool Bpe::may_join(int32_t left, int32_t right) const {
  return std::max(left, right) < std::ssize(tables_->ends) && tables_->junctions[junction(left, right)];
}

std::string_view Bpe::without_affixes(std::string_view spelling) const {
  if (spelling.size() > prefix_.size() && spelling.starts_with(prefix_)) spelling.remove_prefix(prefix_.size());
  if (spelling.size() > suffix_.size() && spelling.ends_with(suffix_)) spelling.remove_suffix(suffix_.size());
  return spelling;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) {
  if (ignores_merges_) {
    if (const int32_t whole = takes_bytes_ ? find(spell_bytes(word)) : find(word); whole != kNone)
      return tokens.push_back(whole);
  }
  const size_t first = tokens.size();
  append_symbols(word, tokens);
  if (tables_->merges.empty()) return;
  // A run's tokens are no more than its symbols, so they overwrite only symbols that have been merged already.
  size_t written = first;
  for (size_t start = first, end = first; start < tokens.size(); start = end) {
    ++end;
    while (end < tokens.size() && tables_->junctions[junction(tokens[end - 1], tokens[end])]) ++end;
    for (const int32_t token : merged(std::span(tokens).subspan(start, end - start))) tokens[written++] = token;
  }
  tokens.resize(written);
}

void Bpe::append_symbols(std::string_view word, std::vector<int32_t>& tokens) {
  bool is_unknown_pending = false;
  const auto append_unknown = [&] {
    is_unknown_pending = false;
    tokens.push_back(find(unknown_.value_or("")));
    if (tokens.back() == kNone)
      throw UsageError("the text needs its unk_token '{}', which is not in its vocabulary", unknown_.value_or(""));
  };
  for (size_t at = 0, bytes = 0; at < word.size(); at += bytes) {
    const auto byte = static_cast<uint8_t>(word[at]);
    const Character character = takes_bytes_ || byte < 0x80 ? Character{byte, 1} : first_character(word.substr(at));
    bytes = character.bytes;
    int32_t symbol = character.code < std::ssize(tables_->symbols) ? tables_->symbols[character.code] : kNone;
    if (symbol == kNone) {
      const std::string spelling = spelling_at(word, at, bytes);
      symbol = find(spelling);
      if (symbol == kNone && append_fallback(spelling, tokens)) continue;
    }
    if (symbol != kNone) {
      if (is_unknown_pending) append_unknown();
      tokens.push_back(symbol);
    } else if (unknown_) {
      if (is_unknown_pending && !fuses_unknown_) append_unknown();
      is_unknown_pending = true;
    } else {
      dropped_bytes += static_cast<int64_t>(bytes);
    }
  }
  if (is_unknown_pending) append_unknown();
}

/// The spelling of the symbol for the character at `at`.
std::string Bpe::spelling_at(std::string_view word, size_t at, size_t bytes) const {
  std::string spelling = at > 0 ? prefix_ : "";
  spelling += takes_bytes_ ? spell_bytes(word.substr(at, bytes)) : word.substr(at, bytes);
  return at + bytes == word.size() ? spelling + suffix_ : spelling;
}

/// Appends a token for each byte of `spelling`, if the vocabulary has them all.
bool Bpe::append_fallback(std::string_view spelling, std::vector<int32_t>& tokens) const {
  const auto token_of = [this](char byte) { return tables_->fallback[static_cast<uint8_t>(byte)]; };
  if (tables_->fallback.empty() || std::ranges::count(spelling, kNone, token_of) > 0) return false;
  std::ranges::transform(spelling, std::back_inserter(tokens), token_of);
  return true;
}

/// The tokens of a run of symbols, until the next call.
std::span<const int32_t> Bpe::merged(std::span<const int32_t> run) {
  if (run.size() == 1) return run;
  const std::string_view key(reinterpret_cast<const char*>(run.data()), run.size_bytes());
  if (const std::vector<int32_t>* known = runs_.find(key)) return *known;
  last_merged_ = merge_all(run);
  runs_.add(key, last_merged_);
  return last_merged_;
}

// The run is a linked list of tokens, and a heap has the merges that have become possible, earliest rank and then
// leftmost first. One that a neighbour's merge has overtaken is dropped when it comes up.
std::vector<int32_t> Bpe::merge_all(std::span<const int32_t> run) const {
  struct Link {
    int32_t token;
    int64_t previous;
    int64_t next;
  };
  std::vector<Link> links;
  links.reserve(run.size());
  for (const int32_t symbol : run) links.push_back({symbol, std::ssize(links) - 1, std::ssize(links) + 1});
  const auto merge_at = [&](int64_t at) {
    return at < 0 || links[at].next == std::ssize(links) ? nullptr
                                                         : find_merge(links[at].token, links[links[at].next].token);
  };
  std::priority_queue<std::pair<int32_t, int64_t>, std::vector<std::pair<int32_t, int64_t>>, std::greater<>> possible;
  const auto consider = [&](int64_t at) {
    if (const Merge* merge = merge_at(at)) possible.emplace(merge->rank, at);
  };
  for (int64_t at = 0; at < std::ssize(links); ++at) consider(at);

  while (!possible.empty()) {
    const auto [rank, at] = possible.top();
    possible.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;
    Link& right = links[links[at].next];
    links[at] = {merge->result, links[at].previous, right.next};
    right.token = kNone;
    if (right.next < std::ssize(links)) links[right.next].previous = at;
    consider(links[at].previous);
    consider(at);
  }
  std::vector<int32_t> tokens;
  for (int64_t at = 0; at < std::ssize(links); at = links[at].next) tokens.push_back(links[at].token);
  return tokens;
}

}  // namespace braid::detail
