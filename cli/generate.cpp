#include <braid/error.h>

#include "commands.h"
#include "hub/locate.h"
#include "run/commands.h"
#include "support/console.h"

#include <memory>

namespace braid::cli {

void add_generate(CLI::App& app) {
  const auto source = std::make_shared<std::string>();
  const auto options = std::make_shared<train::GenerateOptions>();
  CLI::App* command = app.add_subcommand("generate", "Sample text from a model");
  add_path(*command, "source", *source, "A run's folder, a checkpoint, a Hugging Face folder, or a name on the hub")
      ->required();
  const CLI::Option* revision = add_revision(*command);
  command->add_option("-p,--prompt", options->prompt, "The text to continue");
  command->add_option("-n,--tokens,--max-new-tokens", options->tokens, "The most tokens to add (200)");
  command->add_option("--temperature", options->temperature, "0 always takes the likeliest token (0.8)");
  command->add_option("--top-k", options->top_k, "Sample from the k most likely tokens, or from all if k is 0 (0)");
  command->add_option("--top-p", options->top_p,
                      "Nucleus sampling: the probability that the candidate tokens add up to (0.95)");
  command->add_option("--seed", options->seed, "The seed of the sampling (0)");
  add_path(*command, "--tokenizer", options->tokenizer,
           "A tokenizer.json, its folder or a name on the hub, in place of the model's");
  command->callback([source, options, command, revision] {
    if (options->tokens < 0 || options->top_k < 0 || !(options->temperature >= 0)) {
      throw UsageError("--tokens, --top-k and --temperature must be 0 or more");
    }
    if (!(options->top_p > 0 && options->top_p <= 1))
      throw UsageError("--top-p must be above 0 and at most 1, not {}", options->top_p);
    for (const char* name : {"--top-k", "--top-p", "--seed"}) {
      if (options->temperature == 0 && command->count(name) > 0)
        detail::notice("{} has no effect, because --temperature 0 always takes the likeliest token", name);
    }
    options->tokenizer = train::locate_tokenizer(options->tokenizer);
    train::generate(train::locate_model(*source, revision->as<std::string>()), *options);
  });
}

}  // namespace braid::cli
