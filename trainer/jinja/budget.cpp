#include "jinja/budget.h"

namespace braid::jinja {
namespace {

struct Account {
  bool is_open = false;
  int64_t most_steps = 0;
  int64_t most_bytes = 0;
  int64_t steps = 0;
  int64_t bytes = 0;
};

thread_local Account account;

}  // namespace

Budget::Budget(int64_t steps, int64_t bytes) { account = {true, steps, bytes}; }
Budget::~Budget() { account = {}; }

void spend(size_t steps) {
  if (!account.is_open) return;
  if (steps > static_cast<size_t>(account.most_steps - account.steps))
    throw LimitError("the template takes more than {} steps, which is the limit for this input", account.most_steps);
  account.steps += static_cast<int64_t>(steps);
}

void take_memory(size_t bytes) {
  if (!account.is_open) return;
  if (bytes > static_cast<size_t>(account.most_bytes - account.bytes)) {
    throw LimitError("the template takes more than {} MiB of memory, which is the limit for this input",
                     account.most_bytes >> 20);
  }
  spend_on_bytes(bytes);
  account.bytes += static_cast<int64_t>(bytes);
}

void return_memory(size_t bytes) noexcept {
  if (account.is_open) account.bytes -= static_cast<int64_t>(bytes);
}

}  // namespace braid::jinja
