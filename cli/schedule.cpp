#include <braid/error.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/draw.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>

#include "commands.h"
#include "support/choices.h"
#include "support/console.h"
#include "support/files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace braid::cli {
namespace {

using schedule::Schedule;
using schedule::StageCosts;

struct CostOption {
  const char* flag;
  double StageCosts::* field;
  const char* help;
  std::vector<double> values;
};

struct ScheduleOptions {
  std::vector<std::string> sources;
  std::vector<int> ranks = {4};
  std::vector<int> microbatches = {8};
  int stages_per_rank = 0;
  std::array<CostOption, 5> costs = {{
      {"--forward", &StageCosts::forward, "The time of an F (1)"},
      {"--input", &StageCosts::input, "The time of an I (1); a B takes that of an I and a W"},
      {"--weight", &StageCosts::weight, "The time of a W (1)"},
      {"--transfer", &StageCosts::transfer, "The time of a transfer to the next stage or back (0)"},
      {"--activation", &StageCosts::activation, "The size of one microbatch's activations (1)"},
  }};
  bool per_rank = false;
  std::string csv;
  bool communication = false;
  std::string svg;
  bool json = false;
};

struct NamedSchedule {
  std::string name;
  Schedule schedule;
};

bool is_schedule_file(const std::string& source) {
  std::error_code ignored;
  return source.find_first_of("./") != std::string::npos || std::filesystem::is_regular_file(source, ignored);
}

std::vector<NamedSchedule> load_schedules(const ScheduleOptions& options) {
  const std::vector<std::string> names = schedule::names();
  std::vector<NamedSchedule> loaded;
  for (const std::string& source : options.sources.empty() ? names : options.sources) {
    if (is_schedule_file(source)) {
      loaded.push_back({source, schedule::read_csv(source)});
      continue;
    }
    const std::string& name = names[detail::choose("schedule", source, names)];
    for (const int ranks : options.ranks) {
      for (const int microbatches : options.microbatches) {
        loaded.push_back({name, schedule::generate(name, {ranks, microbatches, options.stages_per_rank})});
      }
    }
  }
  return loaded;
}

std::vector<StageCosts> stage_costs(const ScheduleOptions& options, const NamedSchedule& subject) {
  const std::vector<int> placement = subject.schedule.placement();
  std::vector<StageCosts> costs(placement.size());
  for (const CostOption& option : options.costs) {
    const size_t given = option.values.size();
    if (given > 1 && given != costs.size()) {
      throw UsageError("{} has {} values, but {} has {} stages; give one for each, or one for all", option.flag, given,
                       subject.name, costs.size());
    }
    for (size_t stage = 0; stage < costs.size(); ++stage) {
      double& cost = costs[stage].*option.field;
      if (given > 0) cost = option.values[stage % given];
      if (options.per_rank && option.field != &StageCosts::transfer) {
        cost /= static_cast<double>(std::ranges::count(placement, placement[stage]));
      }
    }
  }
  return costs;
}

nlohmann::ordered_json figures(const NamedSchedule& subject, const schedule::Simulation& simulation) {
  std::vector<double> peaks;
  peaks.reserve(simulation.ranks.size());
  for (const auto& rank : simulation.ranks) peaks.push_back(rank.peak_activations);
  return {{"schedule", subject.name},
          {"ranks", subject.schedule.ranks.size()},
          {"stages", subject.schedule.stages()},
          {"microbatches", subject.schedule.microbatches()},
          {"placement", subject.schedule.placement()},
          {"step_time", simulation.step_time},
          {"bubble_share", simulation.bubble_share},
          {"peak_activations", peaks}};
}

int terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 120;
}

void print_timeline(const NamedSchedule& subject, const schedule::Simulation& simulation) {
  detail::say("{}: ranks {}, stages {}, microbatches {}\n\n{}\n", subject.name, subject.schedule.ranks.size(),
              subject.schedule.stages(), subject.schedule.microbatches(), to_text(simulation, terminal_width()));
  detail::say("step time         {:g}\nbubble share      {:.1f}%\npeak activations  {:g} (by rank:",
              simulation.step_time, 100 * simulation.bubble_share, simulation.peak_activations);
  for (const auto& rank : simulation.ranks) detail::say(" {:g}", rank.peak_activations);
  detail::say(")\n");
}

void run_schedule(const ScheduleOptions& options) {
  const std::vector<NamedSchedule> subjects = load_schedules(options);
  if (subjects.size() > 1 && !(options.csv.empty() && options.svg.empty())) {
    throw UsageError("--csv and --svg write one schedule, but {} were chosen; name one, with one shape",
                     subjects.size());
  }
  if (options.csv == "-" && options.json) throw UsageError("--json and '--csv -' both print; give --csv a file");

  constexpr std::string_view kRow = "{:<{}}  {:>5}  {:>6}  {:>12}  {:>9}  {:>6}  {:>16}\n";
  size_t name_width = std::string_view("schedule").size();
  for (const NamedSchedule& subject : subjects) name_width = std::max(name_width, subject.name.size());
  std::string table = fmt::format(kRow, "schedule", name_width, "ranks", "stages", "microbatches", "step time",
                                  "bubble", "peak activations");

  for (const NamedSchedule& subject : subjects) {
    const Schedule compiled = compile(subject.schedule);
    const schedule::Simulation simulation = simulate(compiled, stage_costs(options, subject));
    if (!options.svg.empty()) detail::write_file(options.svg, to_svg(simulation, subject.name));
    if (!options.csv.empty()) {
      const std::string csv = to_csv(options.communication ? compiled : subject.schedule);
      if (options.csv == "-") return detail::write_output(csv);
      detail::write_file(options.csv, csv);
    }
    if (options.json) {
      // In ASCII, so that JSON's own escapes keep a file's name from steering the terminal.
      detail::write_output(figures(subject, simulation).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) +
                           '\n');
    } else if (subjects.size() == 1) {
      print_timeline(subject, simulation);
    } else {
      table +=
          fmt::format(kRow, subject.name, name_width, compiled.ranks.size(), compiled.stages(), compiled.microbatches(),
                      fmt::format("{:g}", simulation.step_time), fmt::format("{:.1f}%", 100 * simulation.bubble_share),
                      fmt::format("{:g}", simulation.peak_activations));
    }
  }
  if (options.json || subjects.size() == 1) return;
  detail::say("{}", table);
  if (!options.per_rank) detail::say("\nCosts are for each stage. To compare for one model, add --per-rank.\n");
}

}  // namespace

void add_schedule(CLI::App& app) {
  const auto options = std::make_shared<ScheduleOptions>();
  CLI::App* command =
      app.add_subcommand("schedule", "Check, simulate and draw a pipeline schedule, or compare several");
  add_path(*command, "schedule", options->sources,
           fmt::format("CSV files, or any of {} (all of them)", fmt::join(schedule::names(), ", ")));

  const auto add_list = [&](const char* flags, auto& values, const char* help) {
    return command->add_option(flags, values, help)->delimiter(',')->allow_extra_args(false);
  };
  const std::array shape = {
      add_list("-p,--ranks", options->ranks, "Pipeline ranks; a list compares (4)"),
      add_list("-m,--microbatches", options->microbatches, "Microbatches in a step; a list compares (8)"),
      command->add_option("-v,--stages-per-rank", options->stages_per_rank, "(what the schedule needs: 1 or 2)"),
  };
  const std::string costs = "Costs: one number, or a list with one for each stage";
  for (CostOption& cost : options->costs) add_list(cost.flag, cost.values, cost.help)->group(costs);
  command->add_flag("--per-rank", options->per_rank, "Divide the costs, but for --transfer, by the rank's stages")
      ->group(costs);

  CLI::Option* csv = add_path(*command, "--csv", options->csv, "Write the schedule to this file; - prints it alone");
  command->add_flag("--communication", options->communication, "Add transfers and sharding to the CSV")->needs(csv);
  add_path(*command, "--svg", options->svg, "Draw the timeline in this file");
  command->add_flag("--json", options->json, "Print the figures as JSON, a line for each schedule");

  command->callback([options, shape] {
    const bool only_files = !options->sources.empty() && std::ranges::all_of(options->sources, is_schedule_file);
    for (const CLI::Option* option : shape) {
      if (only_files && option->count() > 0) {
        throw UsageError("{} has no use with a CSV file, which fixes the shape; leave it out", option->get_name());
      }
    }
    run_schedule(*options);
  });
}

}  // namespace braid::cli
