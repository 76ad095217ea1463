// Chat templates, and the records that they render.

#include "chat/chat.h"
#include "support/json.h"
#include "tests/fuzz/targets.h"

#include <fmt/format.h>

namespace braid::fuzz {
namespace {

constexpr const char* kValidChat = R"({"tools": "[{'name': 'f', 'n': 1}]", "messages": [
    {"role": "user", "content": [{"type": "text", "text": " a\u00e9 "}], "weight": 1},
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": [1.5, null]}"}}]},
    {"from": "observation", "value": "2"}, {"role": "assistant", "content": "<think>b</think>c", "weight": 0}]})";

constexpr const char* kValidTemplate = R"({%- macro f(x, n=2) %}{{ x|tojson(indent=n) ~ '%s' % 1.5 }}{% endmacro %}
{%- set ns = namespace(last=-1) %}{% set head | trim %} {{ tools|map('string')|join(',') }} {% endset %}{{ head }}
{%- for m in messages[::1] if m.role != 'x' %}{# a #}{% set ns.last = loop.index0 * 2 // 1 %}<{{ m['role'] }}>
  {%- if m.content is string %}{{ m.content.split('</think>')[-1].strip()[0:9] + "\x21" }}
  {%- elif m.tool_calls %}{% for k, v in m.tool_calls[0].function|dictsort %}{{ f({k: [v, (1,)]}) }}{% break %}{% endfor %}
  {%- endif %}{% generation %}<end>{% endgeneration %}
{%- endfor %}{{ '<assistant>' if add_generation_prompt else range(3)|select('odd')|list }})";

/// Has no generation blocks, so braid must find the assistant's turns itself.
constexpr const char* kPlainTemplate = R"({% for m in messages %}<{{ m.role }}>{{ m.content|trim }}<end>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %})";

chat::Encoder encoder_of(std::string_view source) {
  static const Tokenizer bytes(byte_tokenizer_files());
  return {{{"chat_template.jinja", std::string(source)}}, bytes, "2030-01-01"};
}

void encode_chat(chat::Encoder& encoder, const nlohmann::ordered_json& record) {
  const chat::EncodedChat encoded = encoder.encode(record);
  if (encoded.trained.size() != encoded.tokens.size()) throw std::logic_error("a chat's mask has the wrong length");
}

}  // namespace

void parse_template(std::string_view input) {
  static const auto record = nlohmann::ordered_json::parse(kValidChat);
  chat::Encoder encoder = encoder_of(input);
  encode_chat(encoder, record);
}

Seeds template_seeds() {
  Seeds seeds = {kValidTemplate, kPlainTemplate};
  for (const char* expression :
       {"'%.2f %d %r' % (1.5, 2, 'a') ~ '{} {0}'.format(1) ~ strftime_now('%d %b %Y')",
        "'a b'.replace('a', 'c', 1).title().rsplit(' ', 1)|last|indent(2, true)|upper|replace('B', 'b')",
        "[3, 1, 2]|sort(reverse=true)|unique|reject('eq', 1)|list|length ** 2 % 3 - '7'|int + '1.5'|float|abs",
        "messages|selectattr('role', 'in', ['user'])|map(attribute='role')|first|default('a')|capitalize",
        "dict(a=1).items()|list ~ ('ab' * 2)[-3:9:2] ~ range(1, 9, 3)|reverse|list ~ (4 is divisibleby 2)"}) {
    seeds.push_back(fmt::format("{{{{ {} }}}}{}", expression, kPlainTemplate));
  }
  return seeds;
}

void parse_chat(std::string_view input) {
  static std::array encoders = {encoder_of(kPlainTemplate), encoder_of(kValidTemplate)};
  detail::parse_json_object(input, "input");
  const auto record = nlohmann::ordered_json::parse(input);
  chat::is_chat(record);
  encode_chat(encoders.at(record.contains("tools") ? 1 : 0), record);
}

Seeds chat_seeds() {
  return {kValidChat,
          R"({"system": "a", "conversations": [{"from": "human", "value": "b"}, {"from": "gpt", "value": "c"}]})",
          R"({"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]})",
          R"({"prompt": [{"role": "user", "content": "a"}], "completion": "[{'role': 'assistant', 'content': 'b'}]",
              "chat_template_kwargs": {"enable_thinking": false}, "documents": [{"text": "c"}]})",
          R"({"tools": [], "functions": [{"name": "f"}], "conversations": [{"from": "user", "value": "a"},
              {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {}}"}]})"};
}

}  // namespace braid::fuzz
