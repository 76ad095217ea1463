#include "config/settings.h"
#include "plan/machine.h"

#include <CLI/CLI.hpp>

#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

namespace braid::train {

double parse_bytes(std::string_view what, std::string_view text) {
  double number = 0;
  const char* const end = std::from_chars(text.begin(), text.end(), number).ptr;
  const std::string unit(trimmed({end, text.end()}));
  try {
    // CLI11 takes only whole numbers, so it is asked for the size of one unit.
    std::string factor = "1 " + unit;
    CLI::AsSizeValue(/*kb_is_1000=*/true)(factor);
    if (number > 0 && std::isfinite(number) && !unit.empty() &&
        std::isalpha(static_cast<unsigned char>(unit.back())) != 0)
      return number * std::stod(factor);
  } catch (const CLI::ValidationError&) {  // NOLINT(bugprone-empty-catch): the error below replaces CLI11's
  }
  throw UsageError("{} must be a size such as 16GB or 512MiB, not '{}'", what, text);
}

Machine read_hardware(const std::filesystem::path& file, Config& config) {
  Machine machine;
  bool gpus = false;
  std::string memory;
  std::string overhead;
  std::map<std::string, double> numbers;
  std::vector<Field> table = {{"name", &machine.name}, {"gpus", &gpus}, {"memory", &memory}, {"overhead", &overhead}};
  table.push_back({.key = "ranks_per_host", .target = &machine.ranks_per_host, .range = {1, 1e6}});
  for (const char* key : {"memory_gb_per_second", "float32.product_tflops", "float32.attention_tflops",
                          "bfloat16.product_tflops", "bfloat16.attention_tflops", "inside.latency_us",
                          "inside.gb_per_second", "between.latency_us", "between.gb_per_second"}) {
    table.push_back({.key = key, .target = &numbers[key], .range = {1e-6, 1e9}});
  }
  const std::vector<Setting> settings = parse_settings(read_settings_text(file, "hardware file"), file);
  for (const Setting& setting : settings) apply_setting(setting, table, "docs/planning.md");
  for (const Field& field : table) {
    if (std::ranges::find(settings, field.key, &Setting::key) != settings.end()) continue;
    throw UsageError("'{}' lacks the key {}; docs/planning.md lists the keys", file.string(), field.key);
  }
  machine.memory = parse_bytes(file.string() + ": memory", memory);
  machine.overhead = parse_bytes(file.string() + ": overhead", overhead);
  config.gpus = gpus ? Config::Gpus{.names = {machine.name}, .have_bfloat16 = true} : Config::Gpus();
  machine.product_flops = 1e12 * numbers[config.dtype() + ".product_tflops"];
  machine.attention_flops = 1e12 * numbers[config.dtype() + ".attention_tflops"];
  machine.memory_bytes = 1e9 * numbers["memory_gb_per_second"];
  machine.inside = {1e-6 * numbers["inside.latency_us"], 1e-9 / numbers["inside.gb_per_second"]};
  machine.between = {1e-6 * numbers["between.latency_us"], 1e-9 / numbers["between.gb_per_second"]};
  return machine;
}

}  // namespace braid::train
