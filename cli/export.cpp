#include "hub/export.h"

#include "commands.h"
#include "hub/export_folder.h"
#include "hub/locate.h"
#include "support/choices.h"

#include <memory>

namespace braid::cli {

void add_export(CLI::App& app) {
  struct ExportOptions {
    std::string source;
    std::string destination;
    std::string dtype = "float32";
    bool adapter = false;
  };
  const auto options = std::make_shared<ExportOptions>();
  CLI::App* command = app.add_subcommand("export", "Write a run's model as a Hugging Face folder");
  add_path(*command, "source", options->source,
           "A run's folder, a checkpoint, a Hugging Face folder, or a name on the hub")
      ->required();
  add_path(*command, "folder", options->destination, "A new or empty folder")->required();
  command->add_option("--dtype", options->dtype, "float32, bfloat16 or float16 (float32)");
  command->add_flag("--adapter", options->adapter,
                    "Write a LoRA run's adapters as a PEFT folder, rather than merge them into the weights");
  const CLI::Option* revision = add_revision(*command);
  command->callback([options, revision] {
    const std::vector<std::string> spellings = {"float32", "bfloat16", "float16", "fp32", "bf16", "fp16"};
    const std::string& dtype = spellings[detail::choose("--dtype", options->dtype, spellings) % 3];
    train::ExportFolder::check_is_free(options->destination);  // Before a download, which may take long.
    const auto write = options->adapter ? train::export_adapters : train::export_model;
    write(train::locate_model(options->source, revision->as<std::string>()), options->destination, dtype);
  });
}

}  // namespace braid::cli
