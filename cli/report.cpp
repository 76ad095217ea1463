#include "commands.h"
#include "report/page.h"
#include "support/console.h"

#include <memory>

namespace braid::cli {

void add_report(CLI::App& app) {
  const auto folders = std::make_shared<std::vector<std::string>>();
  const auto output = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("report", "Write a page with the curves and the timeline of a run");
  add_path(*command, "run", *folders, "A run's folder. The curves of several are laid over each other")->required();
  add_path(*command, "-o,--output", *output, "The HTML file to write (report.html in the first run's folder)");
  command->callback([folders, output] {
    const std::vector<report::Run> runs(folders->begin(), folders->end());
    const auto file =
        output->empty() ? std::filesystem::path(folders->front()) / "report.html" : std::filesystem::path(*output);
    report::write_page(file, report::page(runs));
    detail::say("Wrote {}\n", file.string());
  });
}

}  // namespace braid::cli
