#include <braid/models/decoding.h>
#include <braid/nn/dropout.h>

#include "chat/chat.h"
#include "hub/end_tokens.h"
#include "hub/weights.h"
#include "run/commands.h"
#include "run/sampler.h"
#include "support/console.h"
#include "tokenizer/tokenizer.h"

#include <ATen/ATen.h>

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace braid::train {
namespace {

/// The longest text that the model can read. YaRN and linear scaling may reach beyond its `max_position_embeddings`.
int64_t usable_context(const Model& model) {
  using enum RopeScaling::Type;
  constexpr double kLongest = 1e15;
  const std::optional<RopeScaling>& scaling = model.decoder.rope_scaling;
  if (!scaling || (scaling->type != Yarn && scaling->type != Linear)) return model.context;
  const double stretched = std::min(static_cast<double>(scaling->original_seq_len) * scaling->factor, kLongest);
  return std::max(model.context, static_cast<int64_t>(stretched));
}

/// A model that continues one sequence.
class Continuation {
 public:
  Continuation(const Model& model, StoredWeights& weights) : layers_(model.layers()), context_(usable_context(model)) {
    if (model.has_longrope()) short_rope_length_ = model.decoder.rope_scaling->original_seq_len;
    load_weights(std::bind_front(&StoredWeights::read, &weights), parameters(layers_), router_biases(layers_));
    for (const Layer& layer : layers_) layer.module().eval();
  }

  /// The logits of the token after `tokens`, of which the last call saw a prefix. When they outgrow the model's
  /// context, it starts again from the latter half of that.
  at::Tensor next_logits(const std::vector<int32_t>& tokens) {
    if (!decoding_ || std::ssize(tokens) - first_ > context_) {
      seen_ = first_ = std::max<int64_t>(std::ssize(tokens) - (decoding_ ? (context_ + 1) / 2 : context_), 0);
      decoding_.emplace();
    } else if (seen_ - first_ == short_rope_length_) {
      seen_ = first_;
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
  /// Beyond this length LongRoPE rotates every position otherwise, so the KV cache is computed again.
  std::optional<int64_t> short_rope_length_;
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

/// Prints text as it comes, up to the first of the `stops`. It holds back what may turn out to be the start of one.
class Printer {
 public:
  explicit Printer(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  void add(std::string_view piece) {
    if (has_stopped_) return;
    held_ += piece;
    for (size_t at = 0; at <= held_.size(); ++at) {
      const std::string_view rest = std::string_view(held_).substr(at);
      has_stopped_ = std::ranges::any_of(stops_, [&](const std::string& stop) { return rest.starts_with(stop); });
      const bool may_stop =
          std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(rest); });
      if (!has_stopped_ && !may_stop && !rest.empty()) continue;
      print_text(held_.substr(0, at));
      held_.erase(0, has_stopped_ ? held_.size() : at);
      return;
    }
  }
  void finish() { print_text(held_ + "\n"); }
  bool has_stopped() const { return has_stopped_; }

 private:
  std::vector<std::string> stops_;
  std::string held_;
  bool has_stopped_ = false;
};

TokenizerFiles tokenizer_files_for(const Model& model, const GenerateOptions& options) {
  if (options.tokenizer.empty() && model.tokenizer.empty())
    throw UsageError("'{}' comes without a tokenizer.json; pass --tokenizer", model.folder.string());
  TokenizerFiles files = options.tokenizer.empty() ? model.tokenizer : read_tokenizer_files(options.tokenizer);
  if (options.chat_template.empty()) return files;
  return chat::with_chat_template(std::move(files), options.chat_template);
}

std::vector<int32_t> plain_prompt(const std::string& prompt, const Tokenizer& tokenizer) {
  std::vector<int32_t> tokens;
  tokenizer.encode(prompt, tokens);
  const std::vector<int32_t>& prefix = tokenizer.prefix();
  if (std::ranges::mismatch(prefix, tokens).in1 != prefix.end())
    tokens.insert(tokens.begin(), prefix.begin(), prefix.end());
  if (tokens.empty() && tokenizer.end_of_text()) tokens = {*tokenizer.end_of_text()};
  if (tokens.empty()) tokenizer.encode("\n", tokens);
  return tokens;
}

chat::ChatPrompt prompt_for(const GenerateOptions& options, const TokenizerFiles& files, const Tokenizer& tokenizer,
                            const Model& model) {
  if (const auto at = tokenizer.first_invalid(options.prompt))
    throw UsageError("--prompt is not UTF-8 at byte {}", *at);
  chat::ChatPrompt prompt = options.chat ? chat::Encoder(files, tokenizer).prompt(options.prompt, options.system)
                                         : chat::ChatPrompt{options.prompt, plain_prompt(options.prompt, tokenizer)};
  if (tokenizer.dropped_bytes() > 0)
    detail::notice("the tokenizer has no token for {} bytes of --prompt, and leaves them out",
                   tokenizer.dropped_bytes());
  if (prompt.tokens.empty()) throw UsageError("the tokenizer has no token to begin a text with; pass --prompt");

  if (const int32_t largest = std::ranges::max(prompt.tokens); largest >= model.vocabulary) {
    throw UsageError("the prompt has the token {} ('{}'), but the model has only {} tokens; use the model's tokenizer",
                     largest, tokenizer.bytes_of(largest), model.vocabulary);
  }
  return prompt;
}

Sampler sampler_for(const Model& model, const GenerateOptions& options, int64_t prompt_length) {
  try {
    return {generation_settings(model), options, prompt_length};
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", (model.folder / kGenerationFile).string(), error.what());
  }
}

}  // namespace

void generate(const std::filesystem::path& source, const GenerateOptions& options) {
  Model model = open_trained_model(source);
  StoredWeights weights(model);
  const TokenizerFiles files = tokenizer_files_for(model, options);
  const Tokenizer tokenizer(
      files, options.tokenizer.empty() ? model.folder / kTokenizerFile : std::filesystem::path(options.tokenizer));
  for (const std::string& line : tokenizer_notices(files)) detail::write_notice(line);
  if (!options.tokenizer.empty()) name_end_token(model, tokenizer);
  const chat::ChatPrompt prompt = prompt_for(options, files, tokenizer, model);
  std::vector<int32_t> tokens = prompt.tokens;
  Sampler sampler = sampler_for(model, options, std::ssize(tokens));
  for (const auto* lines : {&std::as_const(model).notices, &sampler.notices()})
    std::ranges::for_each(*lines, detail::write_notice);

  const at::NoGradGuard no_grad;
  Continuation continuation(model, weights);
  DecodeStream stream(tokenizer);
  Printer printer(prompt.stops);
  std::string text;
  const auto show = [&](int32_t token) {
    const std::string piece = stream.add(token);
    printer.add(piece);
    text += piece;
    return piece.size();
  };
  // The tokens that `plain_prompt` has put before the prompt's own are not printed.
  std::vector<int32_t> typed;
  if (!options.chat) tokenizer.encode(options.prompt, typed);
  std::ranges::for_each(typed, show);
  while (sampler.has_room(std::ssize(tokens))) {
    const at::Tensor logits = continuation.next_logits(tokens);
    if (!logits.isfinite().all().item<bool>())
      throw UsageError("the model of '{}' gives logits that are not finite; check its weights", model.folder.string());
    tokens.push_back(sampler.draw(logits, tokens));
    if (sampler.is_end(tokens.back())) break;
    const size_t fresh = show(tokens.back());
    if (printer.has_stopped() || sampler.reaches_stop_string(text, fresh)) break;
  }
  printer.add(stream.finish());
  printer.finish();
  if (continuation.has_forgotten())
    detail::notice("the text outgrew the model's context of {} tokens, so the model saw only its end",
                   usable_context(model));
}

}  // namespace braid::train
