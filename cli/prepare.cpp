#include "data/prepare.h"

#include <braid/error.h>

#include "chat/templates.h"
#include "commands.h"
#include "hub/locate.h"
#include "job/run_outputs.h"
#include "support/console.h"
#include "support/counted.h"

#include <fmt/ranges.h>

#include <memory>

namespace braid::cli {
namespace {

struct PrepareArguments {
  std::vector<std::string> inputs;
  std::string tokenizer;
  std::string chat_template;
  std::string output;
  data::PrepareOptions options;
};

void say_counts(const data::Prepared& prepared, const std::filesystem::path& output) {
  std::vector<std::string> kinds;
  for (const auto& [count, kind] : {std::pair(prepared.documents - prepared.pairs - prepared.chats, "document"),
                                    {prepared.pairs, "prompt pair"},
                                    {prepared.chats, "chat"}}) {
    if (count > 0) kinds.push_back(detail::counted(count, kind));
  }
  detail::say("Wrote {} tokens of {} to {}.\n", prepared.tokens, fmt::join(kinds, " and "), output.string());
  if (prepared.prompt_tokens == 0) return;
  const int64_t trained = prepared.tokens - prepared.prompt_tokens;
  detail::say("{} of them ({:.1f}%) are trained on. The other {} are prompts, which {} keeps out of the loss.\n",
              trained, 100.0 * trained / prepared.tokens, prepared.prompt_tokens,
              data::mask_path(output).filename().string());
}

void run_prepare(PrepareArguments arguments) {
  const std::filesystem::path output = std::filesystem::absolute(arguments.output);
  if (output.extension() != ".npy" || output.string().ends_with(".mask.npy"))
    throw UsageError("--output must end in .npy, and not in .mask.npy, but is '{}'", arguments.output);
  const auto is_output = [&](const std::filesystem::path& entry) {
    return train::is_output_of_a_run(entry, output) || train::is_log_or_model(entry);
  };
  const data::Listing listing = data::find_inputs({arguments.inputs.begin(), arguments.inputs.end()}, {is_output});
  TokenizerFiles& files = arguments.options.tokenizer_files;
  files = arguments.tokenizer.empty() ? byte_tokenizer_files()
                                      : read_tokenizer_files(train::locate_tokenizer(arguments.tokenizer));
  arguments.options.names_template = !arguments.chat_template.empty();
  if (arguments.options.names_template)
    files = chat::with_chat_template(files, train::locate_tokenizer(arguments.chat_template));
  const Tokenizer tokenizer(files, arguments.tokenizer);
  if (arguments.options.add_bos) files = with_begin_of_text(files);
  std::error_code error;
  if (create_directories(output.parent_path(), error); error) {
    throw UsageError("cannot create the folder of '{}': {}", arguments.output, error.message());
  }
  for (const std::string& notice : listing.notices) detail::write_notice(notice);
  for (const std::string& notice : tokenizer_notices(files)) detail::write_notice(notice);

  const data::Prepared prepared = data::prepare(listing.inputs, tokenizer, arguments.options, output);
  for (const std::string& notice : prepared.notices) detail::write_notice(notice);
  say_counts(prepared, arguments.output);
  if (arguments.tokenizer.empty()) detail::say("The tokens are the text's bytes, as there is no --tokenizer.\n");
}

}  // namespace

void add_prepare(CLI::App& app) {
  const auto arguments = std::make_shared<PrepareArguments>();
  data::JsonFields& fields = arguments->options.fields;
  CLI::App* command = app.add_subcommand("prepare", "Turn text, records or chats into a file of tokens");
  add_path(*command, "input", arguments->inputs,
           "Text, or records in JSON, Parquet, Arrow, CSV or TSV: files, folders or patterns")
      ->required();
  add_path(*command, "-t,--tokenizer", arguments->tokenizer,
           "A tokenizer.json, its folder, or a name on the hub. Default: the bytes are the tokens");
  add_path(*command, "-o,--output", arguments->output, "The .npy file to write")->required();
  add_path(*command, "--chat-template", arguments->chat_template,
           "The Jinja template that renders chats: a file that holds it, a tokenizer_config.json, or a model's folder. "
           "Default: the tokenizer's own template");
  command->add_option("--text-field", fields.text, "The field that holds a document. Default: text");
  command->add_option("--prompt-field", fields.prompt,
                      "The field that holds a prompt, which is not trained on. Default: prompt");
  command->add_option("--completion-field", fields.completion,
                      "The field that holds the completion, which is trained on. Default: completion");
  command->add_flag("--add-bos", arguments->options.add_bos,
                    "Begin each document with the tokenizer's BOS token, even if the tokenizer does not add it");
  command->callback([arguments, command] {
    arguments->options.fields.names_text = command->count("--text-field") > 0;
    arguments->options.fields.names_pair = command->count("--prompt-field") + command->count("--completion-field") > 0;
    run_prepare(*arguments);
  });
}

}  // namespace braid::cli
