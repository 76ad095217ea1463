#include "chat/turns.h"

#include "jinja/strings.h"

#include <algorithm>
#include <set>

namespace braid::chat {
namespace {

constexpr size_t kNone = std::string_view::npos;

size_t common_length(std::string_view one, std::string_view other) {
  return std::ranges::mismatch(one, other).in1 - one.begin();
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, jinja::skip_space_backwards(text, text.size()));
}

/// The end of the first place where `text` has the longest start of `sought`. It is 0 if there is no such place.
size_t end_of_best_match(std::string_view text, std::string_view sought) {
  size_t end = 0;
  for (size_t at = 0, length = 0; length < sought.size();) {
    at = jinja::find_text(text, sought.substr(0, length + 1), at);
    if (at == kNone) break;
    length = common_length(text.substr(at), sought);
    end = at + length;
  }
  return end;
}

/// The length of a word such as <end> or [END] at the start of `text`, or else 0.
size_t bracketed_length(std::string_view text) {
  if (!text.starts_with('<') && !text.starts_with('[')) return 0;
  const size_t last = text.starts_with('<') ? text.find_first_of("<> \n", 1)
                                            : text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_/", 1);
  return last != kNone && last > 1 && text[last] == (text.starts_with('<') ? '>' : ']') ? last + 1 : 0;
}

/// The excerpts of one message that follow each other, or the place of an answer that has none.
struct Turn {
  size_t message = 0;
  size_t first = 0;  ///< The index of the first excerpt.
  size_t end = 0;    ///< The index after the last.
};

std::vector<Turn> turns_in(const Conversation& chat, const std::vector<Excerpt>& excerpts) {
  std::vector<bool> has_excerpt(chat.messages.size());
  std::vector<size_t> after_last(chat.messages.size());
  std::vector<Turn> turns;
  for (size_t index = 0; index < excerpts.size(); ++index) {
    const std::optional<size_t> message = excerpts[index].message;
    if (message) after_last[*message] = index + 1;
    if (!excerpts[index].is_spoken) continue;
    has_excerpt[*message] = true;
    if (turns.empty() || turns.back().message != *message || turns.back().end != index)
      turns.push_back({*message, index, index});
    ++turns.back().end;
  }
  size_t place = 0;
  for (size_t message = 0; message < chat.messages.size(); ++message) {
    place = std::max(place, after_last[message]);
    if (is_answer(chat.messages[message]) && !has_excerpt[message]) turns.push_back({message, place, place});
  }
  std::ranges::stable_sort(turns, {}, [](const Turn& turn) { return std::pair(turn.first, turn.end); });
  return turns;
}

}  // namespace

/// Finds the ends of the turns of one chat.
class TurnFinder::Search {
 public:
  Search(const TurnFinder& finder, const Conversation& chat, const Rendering& rendering)
      : finder_(finder), chat_(chat), text_(rendering.text), excerpts_(rendering.excerpts) {}

  /// `taken` is where the turn before ends.
  size_t begin_of(const Turn& turn, size_t taken) {
    const ByteRange gap = gap_before(turn.first);
    const Excerpt* previous = turn.first > 0 ? &excerpts_[turn.first - 1] : nullptr;
    const std::optional<size_t> other = previous != nullptr ? previous->message : std::nullopt;
    // A template may put a tool's result inside the message that calls the tool.
    const size_t count = other ? std::max(turn.message, *other + 1) : turn.message;
    const auto [prompt, is_new] =
        prompts_.try_emplace({role_of(other), other > turn.message ? "inside" : role_of(count - 1)});
    if (is_new) prompt->second = finder_.prompt_after(chat_, count, other > turn.message ? other : std::nullopt);

    const size_t from = std::max(gap.begin, taken);
    const size_t after_prompt = gap.begin + end_of_best_match(view(gap), prompt->second);
    const size_t after_header = from + end_of_best_match(view({from, gap.end}), finder_.header_);
    const size_t begin = std::max(after_prompt, after_header);
    if (begin == gap.begin) return previous != nullptr && previous->is_spoken ? begin : gap.end;
    // A prompt that ends with <think> agrees with the first character of </think>.
    const size_t word = view({from, begin}).find_last_of("<[");
    const bool cuts_word = word != kNone && from + word + bracketed_length(view({from + word, gap.end})) > begin;
    return cuts_word ? from + word : begin;
  }

  /// Nothing, if the template has left the message out.
  std::optional<size_t> end_of(const Turn& turn, size_t begin) {
    ByteRange gap = gap_before(turn.end);
    gap.begin = std::max(gap.begin, begin);
    const std::string_view after = view(gap);
    size_t end = kNone;
    for (const std::string& mark : finder_.turn_ends_) {
      if (const size_t at = jinja::find_text(after, mark); at != kNone) end = std::min(end, at + mark.size());
    }
    if (end != kNone) return gap.begin + end;
    if (turn.first == turn.end) return std::nullopt;
    return gap.begin + unusual_end(turn, after);
  }

 private:
  /// For a turn without a usual end, such as a call that ends with <|call|>: it ends as it would as a chat's last.
  size_t unusual_end(const Turn& turn, std::string_view after) {
    const auto [ending, is_new] = endings_.try_emplace(chat_.messages[turn.message].contains("tool_calls"));
    if (is_new)
      ending->second = finder_.renderer_.try_render(chat_, turn.message + 1, false).value_or(Rendering()).tail();
    const std::vector<std::string_view> marks = finder_.marks_in(ending->second);
    size_t end = common_length(after, without_trailing_space(ending->second));
    if (!marks.empty()) {
      const size_t last = after.rfind(marks.back());
      end = last != kNone ? last + marks.back().size() : 0;
    }
    if (!finder_.ends_with_next_header_) return end;
    const std::vector<std::string_view> next = finder_.marks_in(after.substr(end));
    const bool is_answer_next = turn.end < excerpts_.size() && excerpts_[turn.end].is_spoken;
    return next.empty() || is_answer_next ? end : next.front().data() + next.front().size() - after.data();
  }

  /// The template's own text before the excerpt with this index, or at the end.
  ByteRange gap_before(size_t index) const {
    return {index > 0 ? excerpts_[index - 1].end : 0, index < excerpts_.size() ? excerpts_[index].begin : text_.size()};
  }
  std::string_view view(ByteRange range) const { return text_.substr(range.begin, range.end - range.begin); }

  /// Roles that no template knows count as one, which bounds the number of prompts.
  std::string role_of(std::optional<size_t> message) const {
    if (!message || *message >= chat_.messages.size()) return "";
    const auto& role = chat_.messages[*message].at("role").get_ref<const std::string&>();
    return role == "system" || role == "user" || role == "assistant" || role == "tool" ? role : "other";
  }

  const TurnFinder& finder_;
  const Conversation& chat_;
  std::string_view text_;
  const std::vector<Excerpt>& excerpts_;
  std::map<std::pair<std::string, std::string>, std::string> prompts_;
  std::map<bool, std::string> endings_;
};

TurnFinder::TurnFinder(const Renderer& renderer, Tokenizer tokenizer)
    : renderer_(renderer), tokenizer_(std::move(tokenizer)) {
  probe_header();
  probe_turn_ends();
}

void TurnFinder::probe_header() {
  const Conversation chat = sample_chat({"user", "assistant"});
  const std::string prompt = prompt_after(chat, 1);
  const Rendering question = renderer_.try_render(chat, 1, false).value_or(Rendering());
  header_ = prompt.substr(jinja::skip_space(prompt, common_length(prompt, question.tail())));
}

void TurnFinder::probe_turn_ends() {
  std::optional<Rendering> sample =
      renderer_.try_render(sample_chat({"user", "assistant", "user", "assistant"}), 4, false);
  if (!sample)
    sample = renderer_.try_render(sample_chat({"system", "user", "assistant", "user", "assistant"}), 5, false);
  if (!sample) sample = renderer_.try_render(sample_chat({"user", "assistant"}), 2, false);
  if (!sample) return;
  const std::string_view last = sample->tail();
  const auto answer = std::ranges::adjacent_find(
      sample->excerpts, [](const Excerpt& one, const Excerpt& next) { return one.is_spoken && !next.is_spoken; });
  after_answer_ =
      answer == sample->excerpts.end() ? last : sample->text.substr(answer->end, answer[1].begin - answer->end);

  const std::string_view common = last.substr(0, common_length(last, after_answer_));
  std::vector<std::string_view> marks = marks_in(last);
  std::erase_if(marks,
                [&](std::string_view mark) { return mark.data() + mark.size() > common.data() + common.size(); });
  if (!marks.empty()) {
    // Some templates always end with the assistant's header.
    const std::string_view more = last.substr(common.size());
    if (!more.empty() && prompt_after(sample_chat({"user"}), 1).ends_with(more)) marks.resize(1);
    const auto own = std::ranges::find(marks, tokenizer_.spelling(tokenizer_.end_of_text().value_or(-1)));
    turn_ends_ = {std::string(own != marks.end() ? *own : marks.back())};
  } else if (const std::string_view words = without_trailing_space(common);
             !words.empty() && common.size() == last.size()) {
    turn_ends_ = {std::string(words)};
  } else {
    for (const std::string_view ending : {last, std::string_view(after_answer_)}) {
      if (marks = marks_in(ending); !marks.empty()) turn_ends_.emplace_back(marks.front());
    }
    ends_with_next_header_ = !turn_ends_.empty() && marks_in(last).empty();
  }
}

std::optional<Rendering> TurnFinder::render_prompt(const Conversation& chat, size_t count) const {
  if (renderer_.has_generation_prompt()) return renderer_.try_render(chat, count, true);
  // The prompt is then all that stands before a plain answer, but for a space that belongs to the answer's first word.
  Conversation answered{Json::array(), {}, chat.tools, chat.documents, chat.variables};
  for (size_t index = 0; index < count; ++index) answered.messages.push_back(chat.messages[index]);
  answered.messages.push_back(sample_chat({"assistant"}).messages[0]);
  std::optional<Rendering> prompt = renderer_.try_render(answered, count + 1, false);
  if (!prompt || prompt->excerpts.empty() || prompt->excerpts.back().message != count) return std::nullopt;
  prompt->text.resize(prompt->excerpts.back().begin);
  prompt->excerpts.pop_back();
  while (prompt->tail().ends_with(' ')) prompt->text.pop_back();
  return prompt;
}

std::string TurnFinder::prompt_after(const Conversation& chat, size_t count, std::optional<size_t> message) const {
  Rendering prompt = render_prompt(chat, count).value_or(Rendering());
  for (; message && !prompt.excerpts.empty() && prompt.excerpts.back().message != message; prompt.excerpts.pop_back())
    prompt.text.resize(prompt.excerpts.back().begin);
  return std::string(prompt.tail());
}

std::string TurnFinder::generation_prompt(const Conversation& chat) const {
  const std::optional<Rendering> prompt = render_prompt(chat, chat.messages.size());
  return prompt ? prompt->text : renderer_.render(chat, chat.messages.size(), true).text;
}

std::vector<std::string_view> TurnFinder::marks_in(std::string_view text) const {
  while (!text.empty() && (text.front() & 0xC0) == 0x80) text.remove_prefix(1);
  std::vector<int32_t> tokens;
  tokenizer_.encode(text, tokens);
  std::set<std::string_view, std::greater<>> added;
  for (const int32_t token : tokens) {
    const std::string_view spelling = tokenizer_.spelling(token);
    if (tokenizer_.is_added(token) && !without_trailing_space(spelling).empty()) added.insert(spelling);
  }
  std::vector<std::string_view> marks;
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    const auto token =
        std::ranges::find_if(added, [&](std::string_view spelling) { return rest.starts_with(spelling); });
    const size_t length = token != added.end() ? token->size() : bracketed_length(rest);
    if (length > 0) marks.push_back(rest.substr(0, length));
    at += std::max<size_t>(length, 1);
  }
  return marks;
}

std::vector<ByteRange> TurnFinder::trained_turns(const Conversation& chat, const Rendering& rendering) const {
  Search search(*this, chat, rendering);
  std::vector<ByteRange> ranges;
  size_t taken = 0;
  for (const Turn& turn : turns_in(chat, rendering.excerpts)) {
    const size_t begin = search.begin_of(turn, taken);
    const std::optional<size_t> end = search.end_of(turn, begin);
    if (!end) continue;
    if (chat.is_trained[turn.message] && *end > begin) ranges.push_back({begin, *end});
    taken = *end;
  }
  return ranges;
}

}  // namespace braid::chat
