#include <braid/models/decoding.h>
#include <braid/nn/dropout.h>

#include "hub/json_settings.h"
#include "hub/weights.h"
#include "run/commands.h"
#include "support/console.h"
#include "tokenizer/tokenizer.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <unistd.h>

#include <algorithm>
#include <set>

namespace braid::train {
namespace {

int32_t draw_token(const at::Tensor& logits, const GenerateOptions& options, const at::Generator& generator) {
  if (options.temperature == 0) return logits.argmax().item<int32_t>();
  const auto [best, tokens] = logits.topk(options.top_k > 0 ? std::min(options.top_k, logits.numel()) : logits.numel());
  const at::Tensor chances = ((best - best[0]).to(at::kDouble) / options.temperature).softmax(0);
  const at::Tensor nucleus = chances.masked_fill(chances.cumsum(0) - chances >= options.top_p, 0);
  return tokens[nucleus.multinomial(1, false, generator).item<int64_t>()].item<int32_t>();
}

/// A model that continues one sequence.
class Continuation {
 public:
  Continuation(const Model& model, StoredWeights& weights) : layers_(model.layers()), context_(model.context) {
    for (const Parameter& parameter : parameters(layers_)) parameter.assign(weights.read(parameter.name()));
    for (const Layer& layer : layers_) layer.module().eval();
  }

  /// The logits of the token after `tokens`, of which the last call saw a prefix. When they outgrow the model's
  /// context, it starts again from the latter half of that.
  at::Tensor next_logits(const std::vector<int32_t>& tokens) {
    if (!decoding_ || std::ssize(tokens) - first_ > context_) {
      seen_ = first_ = std::max<int64_t>(std::ssize(tokens) - (decoding_ ? (context_ + 1) / 2 : context_), 0);
      decoding_.emplace();
    }
    const at::Tensor fresh = at::tensor(at::ArrayRef(tokens).slice(seen_), at::kLong).unsqueeze(0);
    NamedTensors named = {{kSampleKeys, at::Tensor()}};
    const at::Tensor hidden = forward({layers_.begin(), layers_.end() - 1}, {fresh}, named)[0];
    decoding_->advance(fresh.size(1));
    seen_ = std::ssize(tokens);
    return layers_.back()({hidden.slice(1, -1)})[0].flatten();
  }

  /// Whether the model has been given less than all of the tokens.
  bool has_forgotten() const { return first_ > 0; }

 private:
  Layers layers_;
  int64_t context_;
  std::optional<Decoding> decoding_;
  int64_t first_ = 0;
  int64_t seen_ = 0;
};

/// Writes decoded text to standard output: as it is, but `printable` on a terminal.
void print_text(std::string_view text) {
  static const bool kOnTerminal = isatty(STDOUT_FILENO) != 0;
  detail::write_output(kOnTerminal ? detail::printable(text) : text);
  detail::check_output();
}

Tokenizer tokenizer_for(const Model& model, const GenerateOptions& options) {
  const bool is_own = options.tokenizer.empty();
  if (is_own && model.tokenizer.empty())
    throw UsageError("'{}' comes without a tokenizer.json; pass --tokenizer", model.folder.string());
  const TokenizerFiles files = is_own ? model.tokenizer : read_tokenizer_files(options.tokenizer);
  Tokenizer tokenizer(files, is_own ? model.folder / kTokenizerFile : std::filesystem::path(options.tokenizer));
  for (const std::string& line : tokenizer_notices(files)) detail::write_notice(line);
  if (model.vocabulary > tokenizer.size()) {
    detail::notice("the model has {} tokens and the tokenizer only {}, so the others are never drawn", model.vocabulary,
                   tokenizer.size());
  }
  return tokenizer;
}

std::vector<int32_t> prompt_tokens(const std::string& prompt, const Tokenizer& tokenizer, const Model& model) {
  if (const auto at = tokenizer.first_invalid(prompt)) throw UsageError("--prompt is not UTF-8 at byte {}", *at);
  std::vector<int32_t> tokens;
  tokenizer.encode(prompt, tokens);
  if (tokenizer.dropped_bytes() > 0)
    detail::notice("the tokenizer has no token for {} bytes of --prompt, and leaves them out",
                   tokenizer.dropped_bytes());
  const std::vector<int32_t>& prefix = tokenizer.prefix();
  if (std::ranges::mismatch(prefix, tokens).in1 != prefix.end())
    tokens.insert(tokens.begin(), prefix.begin(), prefix.end());
  if (tokens.empty() && tokenizer.end_of_text()) tokens = {*tokenizer.end_of_text()};
  if (tokens.empty()) tokenizer.encode("\n", tokens);
  if (tokens.empty()) throw UsageError("the tokenizer has no token to begin a text with; pass --prompt");

  if (const int32_t largest = std::ranges::max(tokens); largest >= model.vocabulary) {
    throw UsageError("the prompt has the token {} ('{}'), but the model has only {} tokens; use the model's tokenizer",
                     largest, tokenizer.bytes_of(largest), model.vocabulary);
  }
  return tokens;
}

/// The tokenizer's end of text, and the model's `eos_token_id`s. Those count only if they are added tokens: a model
/// that was trained with another tokenizer than its first keeps ids that now stand for ordinary text.
std::set<int64_t> stop_tokens(const Model& model, const Tokenizer& tokenizer) {
  std::set<int64_t> stops;
  if (tokenizer.end_of_text()) stops.insert(*tokenizer.end_of_text());
  const JsonSettings settings{model.settings};
  const JsonSettings generation{settings.get(kGenerationSettings, nullptr)};
  for (const nlohmann::json& id : generation.get("eos_token_id", settings.get("eos_token_id", nullptr))) {
    if (id.is_number_integer() && tokenizer.is_added(id.get<int64_t>())) stops.insert(id.get<int64_t>());
  }
  return stops;
}

void name_unused_generation_settings(const Model& model) {
  const JsonSettings generation{model.settings.value(kGenerationSettings, nlohmann::json())};
  const auto unused = generation.unknown({"_from_model_config", "transformers_version", "bos_token_id", "eos_token_id",
                                          "pad_token_id", "use_cache", "output_attentions", "output_hidden_states"});
  if (unused.empty()) return;
  detail::notice("generate follows its own options, and not these settings of {}: {}", kGenerationFile,
                 fmt::join(unused, ", "));
}

}  // namespace

void generate(const std::filesystem::path& source, const GenerateOptions& options) {
  const Model model = open_model(source);
  StoredWeights weights(model);
  const Tokenizer tokenizer = tokenizer_for(model, options);
  std::vector<int32_t> tokens = prompt_tokens(options.prompt, tokenizer, model);
  const std::set<int64_t> stops = stop_tokens(model, tokenizer);
  for (const std::string& line : model.notices) detail::write_notice(line);
  name_unused_generation_settings(model);

  const at::NoGradGuard no_grad;
  Continuation continuation(model, weights);
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(options.seed);
  // The tokens that `prompt_tokens` has put before the prompt's own are not printed.
  DecodeStream text(tokenizer);
  std::vector<int32_t> typed;
  tokenizer.encode(options.prompt, typed);
  for (const int32_t token : typed) print_text(text.add(token));
  for (int64_t i = 0; i < options.tokens; ++i) {
    const at::Tensor logits = continuation.next_logits(tokens).slice(0, 0, tokenizer.size());
    if (!logits.isfinite().all().item<bool>())
      throw UsageError("the model of '{}' gives logits that are not finite; check its weights", model.folder.string());
    tokens.push_back(draw_token(logits, options, generator));
    if (stops.contains(tokens.back())) break;
    print_text(text.add(tokens.back()));
  }
  print_text(text.finish() + "\n");
  if (continuation.has_forgotten())
    detail::notice("the text outgrew the model's context of {} tokens, so the model saw only its end", model.context);
}

}  // namespace braid::train
