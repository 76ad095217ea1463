#include "jinja/lexer.h"

#include <braid/error.h>

#include "jinja/strings.h"

#include <algorithm>
#include <charconv>

namespace braid::jinja {
namespace {

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool is_letter(char byte) { return byte == '_' || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'); }

/// Every line end becomes "\n", and a last one is dropped.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() {
    while (at_ < source_.size()) {
      const size_t tag = next_tag();
      add_data(tag);
      if (tag == source_.size()) break;
      const char kind = source_[tag + 1];
      if (kind == '#') {
        skip_comment();
      } else if (kind != '%' || !read_raw()) {
        read_tag(kind == '%');
      }
    }
    add(Token::Kind::End, "");
    return std::move(tokens_);
  }

 private:
  static constexpr size_t kNowhere = std::string_view::npos;

  char byte_at(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  bool has_at(size_t at, std::string_view text) const {
    return at <= source_.size() && source_.substr(at).starts_with(text);
  }
  size_t after_opening(size_t tag) const { return tag + (byte_at(tag + 2) == '-' || byte_at(tag + 2) == '+' ? 3 : 2); }

  void move_to(size_t at) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(at_, at - at_), '\n'));
    at_ = at;
  }
  void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  [[noreturn]] void fail(std::string_view problem) const { throw UsageError("line {}: {}", line_, problem); }

  size_t next_tag() const {
    for (size_t at = at_; (at = source_.find('{', at)) != kNowhere; ++at) {
      if (const char next = byte_at(at + 1); next == '{' || next == '%' || next == '#') return at;
    }
    return source_.size();
  }

  /// Adds the text before `tag`, without the white space that the tag strips.
  void add_data(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    if (byte_at(tag + 2) == '-') {
      text = text.substr(0, skip_space_backwards(text, text.size()));
    } else if (tag < source_.size() && byte_at(tag + 1) != '{' && byte_at(tag + 2) != '+') {
      const size_t line = text.rfind('\n') + 1;
      const bool begins_line = line > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (begins_line && skip_space(text, line) == text.size()) text = text.substr(0, line);
    }
    if (!text.empty()) add(Token::Kind::Data, text);
    move_to(tag);
  }

  /// If `closing`, with or without a sign, stands at `at`: the end of it and of the white space that it strips.
  size_t after_closing(size_t at, std::string_view closing) const {
    const bool is_block = closing != "}}";
    if (byte_at(at) == '-' && has_at(at + 1, closing)) return skip_space(source_, at + 3);
    if (byte_at(at) == '+' && has_at(at + 1, closing) && is_block) return at + 3;
    if (!has_at(at, closing)) return kNowhere;
    return at + (is_block && byte_at(at + 2) == '\n' ? 3 : 2);
  }

  void skip_comment() {
    for (size_t at = after_opening(at_); at < source_.size(); ++at) {
      if (const size_t end = after_closing(at, "#}"); end != kNowhere) return move_to(end);
    }
    fail("a comment has no end");
  }

  /// If the statement at `tag` begins with `name`: where its closing would stand.
  size_t after_name(size_t tag, std::string_view name) const {
    const size_t at = skip_space(source_, after_opening(tag));
    return has_at(at, name) ? skip_space(source_, at + name.size()) : source_.size();
  }

  bool read_raw() {
    const size_t closing = after_name(at_, "raw");
    if (after_closing(closing, "%}") == kNowhere || byte_at(closing) == '+') return false;
    move_to(byte_at(closing) == '-' ? after_closing(closing, "%}") : closing + 2);
    for (size_t tag = at_; (tag = source_.find("{%", tag)) != kNowhere; ++tag) {
      const size_t end = after_closing(after_name(tag, "endraw"), "%}");
      if (end == kNowhere) continue;
      add_data(tag);
      move_to(end);
      return true;
    }
    fail("'raw' has no 'endraw'");
  }

  void read_tag(bool is_statement) {
    add(is_statement ? Token::Kind::BeginStatement : Token::Kind::BeginOutput, is_statement ? "{%" : "{{");
    const std::string_view closing = is_statement ? "%}" : "}}";
    move_to(after_opening(at_));
    for (int64_t brackets = 0;;) {
      move_to(skip_space(source_, at_));
      if (at_ == source_.size()) fail(fmt::format("the template ends before '{}'", closing));
      if (const size_t end = brackets > 0 ? kNowhere : after_closing(at_, closing); end != kNowhere) {
        add(Token::Kind::EndTag, closing);
        return move_to(end);
      }
      const char first = source_[at_];
      if (first == '(' || first == '[' || first == '{') ++brackets;
      if (first == ')' || first == ']' || first == '}') --brackets;
      if (first == '\'' || first == '"') {
        read_string(first);
      } else if (is_digit(first)) {
        read_number();
      } else if (is_letter(first)) {
        take(Token::Kind::Name, after_word(at_));
      } else {
        read_symbol();
      }
    }
  }

  void take(Token::Kind kind, size_t end) {
    add(kind, source_.substr(at_, end - at_));
    move_to(end);
  }

  size_t after_word(size_t at) const {
    while (is_letter(byte_at(at)) || is_digit(byte_at(at))) ++at;
    return at;
  }

  void read_number() {
    const auto after_digits = [this](size_t at) {
      while (is_digit(byte_at(at)) || (byte_at(at) == '_' && is_digit(byte_at(at + 1)))) ++at;
      return at;
    };
    size_t end = after_digits(at_);
    if (source_[at_ - 1] != '.') {  // As in `messages.0.1`.
      if (byte_at(end) == '.' && is_digit(byte_at(end + 1))) end = after_digits(end + 1);
      const size_t exponent = end + (byte_at(end + 1) == '-' || byte_at(end + 1) == '+' ? 2 : 1);
      if ((byte_at(end) | 0x20) == 'e' && is_digit(byte_at(exponent))) end = after_digits(exponent);
    }
    take(Token::Kind::Number, end);
  }

  void read_symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (has_at(at_, pair)) return take(Token::Kind::Symbol, at_ + 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(source_[at_]) == kNowhere)
      fail(fmt::format("unexpected character '{}'", source_.substr(at_, next_character(source_, at_) - at_)));
    take(Token::Kind::Symbol, at_ + 1);
  }

  void read_string(char quote) {
    std::string text;
    size_t at = at_ + 1;
    while (byte_at(at) != quote) {
      if (at >= source_.size()) fail("a string has no end");
      if (source_[at] == '\\') {
        at = read_escape(at + 1, text);
      } else {
        text += source_[at++];
      }
    }
    add(Token::Kind::String, text);
    move_to(at + 1);
  }

  /// Appends what the escape after a backslash stands for, and returns its end.
  size_t read_escape(size_t at, std::string& text) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    const char letter = byte_at(at);
    if (const size_t which = kLetters.find(letter); which != kNowhere) {
      text += "\\'\"\a\b\f\n\r\t\v"[which];
      return at + 1;
    }
    if (letter == '\n') return at + 1;
    if (letter == 'N') fail("the escape \\N is not supported");
    const bool is_octal = letter >= '0' && letter <= '7';
    const size_t length = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : is_octal ? 3 : 0;
    if (length == 0) {
      text += '\\';
      return at;
    }
    const std::string_view digits = source_.substr(is_octal ? at : at + 1, length);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, is_octal ? 8 : 16).ptr;
    const bool is_whole = is_octal || static_cast<size_t>(end - digits.data()) == length;
    if (!is_whole || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
      fail(fmt::format("an escape \\{} stands for no character", letter));
    append_code_point(text, static_cast<int32_t>(code));
    return end - source_.data();
  }

  std::string_view source_;
  size_t at_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (!is_utf8(source)) throw UsageError("line 1: the template is not UTF-8");
  return Lexer(with_plain_line_ends(source)).run();
}

}  // namespace braid::jinja
