#include "hub/export.h"

#include "commands.h"
#include "support/choices.h"

#include <memory>

namespace braid::cli {

void add_export(CLI::App& app) {
  struct ExportOptions {
    std::string source;
    std::string destination;
    std::string dtype = "float32";
  };
  const auto options = std::make_shared<ExportOptions>();
  CLI::App* command = app.add_subcommand("export", "Write a run's model as a Hugging Face folder");
  add_path(*command, "source", options->source,
           "A run's folder, a checkpoint, a Hugging Face folder, or a name in its cache")
      ->required();
  add_path(*command, "folder", options->destination, "A new or empty folder")->required();
  command->add_option("--dtype", options->dtype, "float32, bfloat16 or float16 (float32)");
  command->callback([options] {
    const std::vector<std::string> spellings = {"float32", "bfloat16", "float16", "fp32", "bf16", "fp16"};
    train::export_model(options->source, options->destination,
                        spellings[detail::choose("--dtype", options->dtype, spellings) % 3]);
  });
}

}  // namespace braid::cli
