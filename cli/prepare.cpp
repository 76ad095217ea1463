#include <braid/base/error.h>
#include <braid/data/prepare.h>

#include "cli/commands.h"

#include <memory>

namespace braid::cli {
namespace {

struct PrepareOptions {
  std::vector<std::string> inputs;
  std::string tokenizer;
  std::string output;
  data::JsonFields fields;
};

void run_prepare(const PrepareOptions& options) {
  const std::filesystem::path output = std::filesystem::absolute(options.output);
  if (output.extension() != ".npy") throw UsageError("--output must end in .npy, but is '{}'", options.output);
  const std::vector<data::Input> inputs = data::find_inputs({options.inputs.begin(), options.inputs.end()}).inputs;
  const Tokenizer tokenizer(
      options.tokenizer.empty() ? byte_tokenizer_files() : read_tokenizer_files(options.tokenizer), options.tokenizer);
  std::error_code error;
  if (create_directories(output.parent_path(), error); error) {
    throw UsageError("cannot create the folder of '{}': {}", options.output, error.message());
  }
  const data::Prepared prepared = data::prepare(inputs, tokenizer, {options.fields}, output);
  fmt::print("Wrote {} tokens of {} document{} to {}.\n", prepared.tokens, prepared.documents,
             prepared.documents == 1 ? "" : "s", options.output);
  if (prepared.prompt_tokens == 0) return;
  fmt::print("{} of them are prompts. Keep {} beside it, which leaves those out of the loss.\n", prepared.prompt_tokens,
             data::mask_path(output).filename().string());
}

}  // namespace

void add_prepare(CLI::App& app) {
  const auto options = std::make_shared<PrepareOptions>();
  CLI::App* command = app.add_subcommand("prepare", "Turn text into a file of tokens");
  command->add_option("input", options->inputs, "Text or JSON Lines, also in gzip or zstd: files, folders or patterns")
      ->required();
  command->add_option("-t,--tokenizer", options->tokenizer,
                      "A tokenizer.json, or its folder (the bytes are the tokens)");
  command->add_option("-o,--output", options->output, "The .npy file to write")->required();
  command->add_option("--text-field", options->fields.text, "The field of a line that holds a document (text)");
  command->add_option("--prompt-field", options->fields.prompt, "That of a prompt, which is not learnt (prompt)");
  command->add_option("--completion-field", options->fields.completion, "That of its completion (completion)");
  command->callback([options] { run_prepare(*options); });
}

}  // namespace braid::cli
