// What a rank learns from outside: the variables of its launcher and of the hub, and the messages of other processes.

#include "download/environment.h"
#include "monitor/reports.h"
#include "monitor/wire.h"
#include "support/console.h"
#include "support/place.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <sys/socket.h>

#include <cstdlib>
#include <sstream>

namespace braid::fuzz {
namespace {

/// Not those that name a descriptor, a process or a file to read.
constexpr const char* kFuzzedVariables = R"(
    RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID ENVIRONMENT
    OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMI_RANK PMI_SIZE MPI_LOCALNRANKS
    SLURM_PROCID SLURM_STEP_ID SLURM_STEP_NUM_TASKS SLURM_STEP_NUM_NODES SLURM_JOB_NUM_NODES SLURM_STEP_NODELIST
    SLURM_JOB_NODELIST_HET_GROUP_0 SLURM_JOB_NODELIST_PACK_GROUP_1 SLURMD_NODENAME
    HF_HOME HF_HUB_CACHE HF_ENDPOINT HF_HUB_OFFLINE HF_HUB_ETAG_TIMEOUT)";

/// While it lives, the fuzzed variables are those among `parts`.
class Variables {
 public:
  explicit Variables(const Parts& parts) {
    std::istringstream names(kFuzzedVariables);
    for (std::string name; names >> name;) {
      before_[name] = detail::variable(name.c_str());
      set(name, parts.contains(name) ? parts.at(name) : "");
    }
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() {
    for (const auto& [name, value] : before_) set(name, value);
  }

 private:
  // setenv would keep every value for ever.
  static void set(const std::string& name, const std::string& value) {
    static std::map<std::string, std::string> entries;
    unsetenv(name.c_str());
    if (!value.empty()) putenv((entries[name] = name + '=' + value).data());
  }

  Parts before_;
};

void parse_wire(std::string_view bytes) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) throw Error("no socket: {}", detail::system_reason());
  detail::Wire wire{detail::Descriptor(ends[0])};
  const detail::Descriptor sender(ends[1]);
  for (const std::string_view half : {bytes.substr(0, bytes.size() / 2), bytes.substr(bytes.size() / 2)}) {
    send(sender.get(), half.data(), half.size(), MSG_DONTWAIT);
    while (const auto message = wire.receive()) wire.send(*message);
  }
  if (wire.closed()) throw UsageError("no message");
}

void parse_launcher_report(std::string_view bytes) {
  static const detail::ReportInbox inbox;
  send(std::stoi(inbox.address()), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (const auto report = inbox.take()) detail::printable(report->diagnosis.message());
}

}  // namespace

void parse_environment(std::string_view input) {
  const Variables variables(split_parts(input));
  detail::Place::from_environment();
  download::cache_folder();
  download::offline_variable();
  download::endpoint();
  download::metadata_timeout();
}

Seeds environment_seeds() {
  return {
      join_parts({{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "29500"}}),
      join_parts({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}),
      join_parts({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}),
      join_parts({{"SLURM_PROCID", "1"},
                  {"SLURM_STEP_NUM_TASKS", "8"},
                  {"SLURM_STEP_NODELIST", "node[03-07,12],r[1-2]n[1-2],other"},
                  {"SLURM_JOB_NODELIST_HET_GROUP_0", "r[1-2]n1"}}),
      join_parts({{"HF_HUB_CACHE", "~/$RANK/${HF_ENDPOINT}"},
                  {"HF_ENDPOINT", "a/"},
                  {"HF_HUB_OFFLINE", "yes"},
                  {"HF_HUB_ETAG_TIMEOUT", "2.5"}})};
}

void parse_messages(std::string_view input) {
  parse_launcher_report(input);
  parse_wire(input);
}

Seeds message_seeds() {
  using namespace std::string_literals;
  return {R"({"password": "a", "rank": 1}
{"status": {"host": "a", "recent": ["b"], "entered": {"c": 2}, "wait": {"peer": -1}, "done": false}}
{"alarm": {"kind": 0, "rank": 1, "message": "\u00e9", "status": 2}}
)",
          "1 3 2 rank 3: \x1B\xC3\xA9\0Rank 3 was on host 'a'"s};
}

}  // namespace braid::fuzz
