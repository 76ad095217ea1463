#include "support/resource_limits.h"

#include "support/descriptor.h"

#include <fmt/ranges.h>

#include <sys/resource.h>

#include <mutex>
#include <thread>
#include <vector>

namespace braid::detail {
namespace {

struct Limit {
  decltype(RLIMIT_AS) resource;
  const char* subject;
  char option;  // Of `ulimit`.
  rlim_t scale = 1;
  const char* unit = "";

  rlim_t value() const {
    rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit.rlim_cur;
  }
};

constexpr Limit kAddressSpaceLimit{RLIMIT_AS, "address space", 'v', 1 << 20, " MB"};
constexpr Limit kDataLimit{RLIMIT_DATA, "data in memory", 'd', 1 << 20, " MB"};
constexpr Limit kOpenFileLimit{RLIMIT_NOFILE, "open files", 'n'};
constexpr Limit kFileSizeLimit{RLIMIT_FSIZE, "a file's size", 'f', 1, " bytes"};
constexpr Limit kThreadLimit{RLIMIT_NPROC, "this user's processes and threads", 'u'};

std::string with_limits(const std::string& message, std::initializer_list<Limit> limits) {
  std::vector<std::string> texts;
  for (const Limit& limit : limits) {
    if (limit.value() == RLIM_INFINITY) continue;
    texts.push_back(fmt::format("on {} is {}{} (ulimit -{})", limit.subject, limit.value() / limit.scale, limit.unit,
                                limit.option));
  }
  return texts.empty() ? message : fmt::format("{}; the limit {}", message, fmt::join(texts, ", and the one "));
}

}  // namespace

void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool memory_is_limited() { return kAddressSpaceLimit.value() != RLIM_INFINITY || kDataLimit.value() != RLIM_INFINITY; }

std::string with_tight_limits(const std::string& message) {
  // There is always a limit on threads, and no distribution sets it lower.
  constexpr rlim_t kUsualThreadLimit = 4096;
  return kThreadLimit.value() < kUsualThreadLimit ? with_limits(message, {kAddressSpaceLimit, kDataLimit, kThreadLimit})
                                                  : with_limits(message, {kAddressSpaceLimit, kDataLimit});
}

std::string with_limit_named(std::string message) {
  constexpr std::string_view kBadAlloc = "std::bad_alloc";
  if (const size_t at = message.find(kBadAlloc); at != std::string::npos) {
    message.replace(at, kBadAlloc.size(), "out of memory: the system refused an allocation");
  }
  // libuv, which serves the store, begins the same words with a small letter.
  const auto mentions = [&](const std::string& words) { return message.find(words.substr(1)) != std::string::npos; };
  if (mentions("(ulimit -")) return message;
  if (mentions(system_reason(EMFILE))) return with_limits(message, {kOpenFileLimit});
  if (mentions(system_reason(EFBIG))) return with_limits(message, {kFileSizeLimit});
  if (mentions(system_reason(ENOMEM)) || mentions("out of memory")) {
    return with_limits(message, {kAddressSpaceLimit, kDataLimit});
  }
  // A thread also fails to start if its stack does not fit.
  if (mentions(system_reason(EAGAIN))) return with_limits(message, {kAddressSpaceLimit, kDataLimit, kThreadLimit});
  return message;
}

void require_open_files(int count) {
  raise_open_file_limit();
  std::vector<Descriptor> trial;
  while (std::ssize(trial) < count) {
    if (trial.emplace_back(open("/", O_PATH | O_CLOEXEC)) || errno != EMFILE) continue;
    throw UsageError("{}", with_limit_named(fmt::format("cannot open {} more files to connect the ranks: {}", count,
                                                        system_reason(EMFILE))));
  }
}

void require_threads(int count) {
  std::mutex gate;
  std::vector<std::jthread> trial;
  const std::scoped_lock closed(gate);
  try {
    while (std::ssize(trial) < count) trial.emplace_back([&] { const std::scoped_lock passing(gate); });
  } catch (const std::system_error& error) {
    throw UsageError("{}", with_limit_named(fmt::format("cannot start {} more threads: {}", count, error.what())));
  }
}

}  // namespace braid::detail
