// The program behind ./run fuzz, which scripts/fuzz.py drives:
//
//   fuzz_parsers --list                                     prints the names of the targets
//   fuzz_parsers --target=NAME --seconds=N [OPTION...] FOLDER   seeds the folder, and fuzzes for so much CPU time
//   fuzz_parsers --target=NAME [OPTION...] FILE             replays one input
//
// The options are libFuzzer's, which ignores those that begin with two dashes. Its own limits count wall time, so on a
// busy machine they would cut a run short, and take an input that had to wait for a hang.

#include "support/files.h"
#include "support/signals.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"

#include <fmt/format.h>

#include <sys/time.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <optional>

namespace braid::fuzz {
namespace {

constexpr time_t kCpuSecondsOfAHang = 30;

const Target* chosen = nullptr;
double last_cpu_second = INFINITY;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

std::optional<std::string> option(std::span<char*> arguments, std::string_view start) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(start)) return std::string(argument.substr(start.size()));
  }
  return std::nullopt;
}

// libFuzzer keeps the input of an abort.
void end_hang(int /*signal*/) {
  constexpr std::string_view kMessage = "SUMMARY: a hang: the input has used up its CPU time\n";
  [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  std::abort();
}

void limit_cpu_time(time_t seconds) {
  const itimerval timer{.it_value = {.tv_sec = seconds}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

void write_seeds(const std::filesystem::path& corpus) {
  for (int number = 0; const std::string& seed : chosen->seeds()) {
    detail::write_file(corpus / fmt::format("seed-{}", number++), seed);
    // This may load the reader of tables, and libFuzzer sees only the code that is loaded before it starts.
    chosen->parse(seed);
  }
  // libFuzzer would not replace a handler that braid has just installed.
  for (const int signal : detail::stop_signals()) std::signal(signal, SIG_DFL);
}

void start(std::span<char*> arguments) {
  const bool lists = option(arguments, "--list").has_value();
  const std::string name = option(arguments, "--target=").value_or("");
  for (const Target& target : targets()) {
    if (lists) fmt::print("{}\n", target.name);
    if (name == target.name) chosen = &target;
  }
  if (lists) std::exit(0);
  if (chosen == nullptr) {
    fmt::print(stderr, "fuzz_parsers: expected --target=NAME, with one of the names that --list prints\n");
    std::exit(2);
  }
  if (const std::filesystem::path corpus = arguments.back(); is_directory(corpus)) write_seeds(corpus);
  if (const auto seconds = option(arguments, "--seconds=")) last_cpu_second = cpu_seconds() + std::stod(*seconds);
  std::signal(SIGPROF, end_hang);
}

void try_input(std::string_view input) {
  limit_cpu_time(kCpuSecondsOfAHang);
  chosen->takes(input);
  limit_cpu_time(0);
  if (cpu_seconds() > last_cpu_second) std::raise(SIGUSR1);  // On which libFuzzer ends in good order.
}

}  // namespace
}  // namespace braid::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer has chosen the names
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  braid::fuzz::start({*argv, static_cast<size_t>(*argc)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  braid::fuzz::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 3 != 0) return LLVMFuzzerMutate(data, size, most);
  return braid::fuzz::mutated({data, data + size}, random).copy(reinterpret_cast<char*>(data), most);
}
// NOLINTEND(readability-identifier-naming)
