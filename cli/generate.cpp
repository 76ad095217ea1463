#include <braid/error.h>

#include "commands.h"
#include "hub/locate.h"
#include "run/commands.h"

#include <cmath>
#include <memory>

namespace braid::cli {

void add_generate(CLI::App& app) {
  const auto source = std::make_shared<std::string>();
  const auto options = std::make_shared<train::GenerateOptions>();
  CLI::App* command = app.add_subcommand("generate", "Sample text from a model");
  command->footer("A setting in the model's generation_config.json replaces the default in brackets.");
  add_path(*command, "source", *source, "A run's folder, a checkpoint, a Hugging Face folder, or a name on the hub")
      ->required();
  const CLI::Option* revision = add_revision(*command);
  CLI::Option* prompt = command->add_option("-p,--prompt", options->prompt, "The text to continue");
  CLI::Option* chat =
      command->add_flag("--chat", options->chat, "Wrap the prompt in the chat template, and print only the answer")
          ->needs(prompt);
  command->add_option("--system", options->system, "The system message of the chat")->needs(chat);
  add_path(*command, "--chat-template", options->chat_template,
           "A .jinja file, a model's folder or a name on the hub, in place of the model's template")
      ->needs(chat);
  command->add_option("-n,--tokens,--max-new-tokens", options->tokens, "The most tokens to add (200)");
  command->add_option("--temperature", options->temperature, "0 always takes the likeliest token (0.8)");
  command->add_option("--top-k", options->top_k, "Sample from the k most likely tokens, or from all if k is 0 (0)");
  command->add_option("--top-p", options->top_p,
                      "Nucleus sampling: the probability that the candidate tokens add up to (0.95)");
  command->add_option("--repetition-penalty", options->repetition_penalty,
                      "A penalty above 1 makes the tokens that are already in the text less likely (1)");
  command->add_option("--seed", options->seed, "The seed of the sampling (0)");
  add_path(*command, "--tokenizer", options->tokenizer,
           "A tokenizer.json, its folder or a name on the hub, in place of the model's");
  command->callback([source, options, revision] {
    if (options->tokens.value_or(0) < 0 || options->top_k.value_or(0) < 0 || !(options->temperature.value_or(0) >= 0)) {
      throw UsageError("--tokens, --top-k and --temperature must be 0 or more");
    }
    if (const double top_p = options->top_p.value_or(1); !(top_p > 0 && top_p <= 1))
      throw UsageError("--top-p must be above 0 and at most 1, not {}", top_p);
    if (const double penalty = options->repetition_penalty.value_or(1); !(penalty > 0 && std::isfinite(penalty)))
      throw UsageError("--repetition-penalty must be above 0, not {}", penalty);
    options->tokenizer = train::locate_tokenizer(options->tokenizer);
    options->chat_template = train::locate_tokenizer(options->chat_template);
    train::generate(train::locate_model(*source, revision->as<std::string>()), *options);
  });
}

}  // namespace braid::cli
