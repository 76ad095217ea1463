#include <braid/models/decoding.h>
#include <braid/nn/dropout.h>
#include <braid/tokenizer/tokenizer.h>
#include <braid/train/commands.h>
#include <braid/train/weights.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cstdio>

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
  explicit Continuation(const Model& model) : layers_(model.layers()), context_(model.context) {
    give_first_weights(model, 0, parameters(layers_));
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

 private:
  Layers layers_;
  int64_t context_;
  std::optional<Decoding> decoding_;
  int64_t first_ = 0;
  int64_t seen_ = 0;
};

void print_now(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

void generate(const std::filesystem::path& source, const GenerateOptions& options) {
  const Model model = open_model(source);
  if (model.tokenizer.empty() && options.tokenizer.empty()) {
    throw UsageError("'{}' comes without a tokenizer.json; pass --tokenizer", model.folder.string());
  }
  const Tokenizer tokenizer = options.tokenizer.empty()
                                  ? Tokenizer(model.tokenizer, model.folder / kTokenizerFile)
                                  : Tokenizer(read_tokenizer_files(options.tokenizer), options.tokenizer);
  std::vector<int32_t> tokens = tokenizer.prefix();
  tokenizer.encode(options.prompt, tokens);
  if (tokens.empty() && tokenizer.end_of_text()) tokens = {*tokenizer.end_of_text()};
  if (tokens.empty()) tokenizer.encode("\n", tokens);

  const at::NoGradGuard no_grad;
  Continuation continuation(model);
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(options.seed);
  print_now(options.prompt);
  for (int64_t i = 0; i < options.tokens; ++i) {
    tokens.push_back(draw_token(continuation.next_logits(tokens).slice(0, 0, tokenizer.size()), options, generator));
    if (tokens.back() == tokenizer.end_of_text()) break;
    print_now(tokenizer.decode(tokens.back()));
  }
  print_now("\n");
}

}  // namespace braid::train
