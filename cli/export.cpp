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
  };
  const auto options = std::make_shared<ExportOptions>();
  CLI::App* command = app.add_subcommand("export", "Write a run's model as a Hugging Face folder");
  add_path(*command, "source", options->source,
           "A run's folder, a checkpoint, a Hugging Face folder, or a name on the hub")
      ->required();
  add_path(*command, "folder", options->destination, "A new or empty folder")->required();
  command->add_option("--dtype", options->dtype, "float32, bfloat16 or float16 (float32)");
  const CLI::Option* revision = add_revision(*command);
  command->callback([options, revision] {
    const std::vector<std::string> spellings = {"float32", "bfloat16", "float16", "fp32", "bf16", "fp16"};
    const std::string& dtype = spellings[detail::choose("--dtype", options->dtype, spellings) % 3];
    train::ExportFolder::check_is_free(options->destination);  // Before a download, which may take long.
    train::export_model(train::locate_model(options->source, revision->as<std::string>()), options->destination, dtype);
  });
}

}  // namespace braid::cli
