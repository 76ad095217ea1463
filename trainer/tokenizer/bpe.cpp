#include "tokenizer/bpe.h"

#include <braid/error.h>

#include "tokenizer/definition.h"
#include "tokenizer/unicode.h"

#include <algorithm>
#include <queue>
#include <tuple>

namespace braid::detail {
namespace {

constexpr int32_t kNone = -1;

uint64_t pair_key(int32_t left, int32_t right) {
  return (uint64_t{static_cast<uint32_t>(left)} << 32) | static_cast<uint32_t>(right);
}

void refuse_other_kinds(const nlohmann::json& model) {
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "of another kind");
  if (type != "BPE") throw UsageError("its model is {}, and braid has only byte-level BPE", type);
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    const nlohmann::json value = model.value(key, nlohmann::json());
    if (nlohmann::json off = {nullptr, "", false, 0}; std::ranges::find(off, value) != off.end()) continue;
    throw UsageError("its model has {} = {}, and braid has only byte-level BPE without that", key, value.dump());
  }
}

}  // namespace

Bpe::Bpe(const nlohmann::json& model) {
  refuse_other_kinds(model);
  const nlohmann::json& vocabulary = model.at("vocab");
  const bool ignore_merges = model.value("ignore_merges", false);
  std::unordered_map<std::string_view, int32_t> numbers;
  byte_tokens_.fill(kNone);
  for (const auto& [spelling, number] : vocabulary.get_ref<const nlohmann::json::object_t&>()) {
    const int32_t token = numbers[spelling] = token_number(number);
    const std::optional<std::string> bytes = spelled_bytes(spelling);
    texts_.resize(std::max<size_t>(texts_.size(), token + 1));
    texts_[token] = bytes.value_or(spelling);
    if (bytes && bytes->size() == 1) byte_tokens_[static_cast<uint8_t>(bytes->front())] = token;
    if (bytes && ignore_merges) whole_words_[*bytes] = token;
  }
  const auto number_of = [&numbers](const std::string& spelling) {
    const auto found = numbers.find(spelling);
    if (found == numbers.end()) throw UsageError("its merges use '{}', which is not in its vocabulary", spelling);
    return found->second;
  };
  if (const auto unknown = model.value("unk_token", nlohmann::json());
      unknown.is_string() && std::ranges::count(byte_tokens_, kNone) > 0) {
    if (model.value("fuse_unk", false)) throw UsageError("its model has fuse_unk = true, which braid does not have");
    std::ranges::replace(byte_tokens_, kNone, number_of(unknown));
  }
  lacks_bytes_ = std::ranges::count(byte_tokens_, kNone) > 0;

  int32_t rank = 0;
  for (const nlohmann::json& merge : model.at("merges")) {
    const std::string first = merge.is_string() ? merge : merge.at(0);
    const std::string left = merge.is_string() ? first.substr(0, first.find(' ')) : first;
    const std::string right = merge.is_string() ? first.substr(first.find(' ') + 1) : merge.at(1).get<std::string>();
    merges_[pair_key(number_of(left), number_of(right))] = {rank++, number_of(left + right)};
  }
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

// The word is a linked list of tokens, and a heap has the merges that have become possible, earliest rank and then
// leftmost first. One that a neighbour's merge has overtaken is dropped when it comes up.
std::vector<int32_t> Bpe::merge_all(std::string_view word) const {
  struct Link {
    int32_t token;
    int64_t previous;
    int64_t next;
  };
  std::vector<Link> links;
  for (const char byte : word) {
    const int32_t token = byte_tokens_[static_cast<uint8_t>(byte)];
    if (token != kNone) links.push_back({token, std::ssize(links) - 1, std::ssize(links) + 1});
  }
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

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) {
  constexpr size_t kLongestRemembered = 64;
  constexpr size_t kMostRemembered = 1 << 17;
  if (const auto whole = whole_words_.find(word); whole != whole_words_.end()) return tokens.push_back(whole->second);
  if (lacks_bytes_) {
    dropped_bytes +=
        std::ranges::count_if(word, [this](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)] == kNone; });
  }
  const auto append = [&tokens](const std::vector<int32_t>& more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  };
  if (merges_.empty()) {
    for (const char byte : word) {
      if (const int32_t token = byte_tokens_[static_cast<uint8_t>(byte)]; token != kNone) tokens.push_back(token);
    }
  } else if (word.size() > kLongestRemembered) {
    append(merge_all(word));
  } else if (const auto known = recent_.find(word); known != recent_.end()) {
    append(known->second);
  } else {
    if (recent_.size() == kMostRemembered) recent_.clear();
    append(recent_.emplace(word, merge_all(word)).first->second);
  }
}

}  // namespace braid::detail
