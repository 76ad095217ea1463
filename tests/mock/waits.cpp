// The linker sends every call of `Future::wait` from outside `src/comm/` through this file, so that the mock can tell
// the calls apart by their return addresses, and leave out one of them. `addr2line -f -C -e PROGRAM OFFSET` names the
// function that holds a call.

#include <braid/comm/future.h>

#include "tests/mock/device.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <dlfcn.h>

namespace braid::mock {
namespace {

thread_local std::vector<std::string> callers;

std::string name_of_call(const void* address) {
  static const auto* const start = [address] {
    Dl_info program{};
    dladdr(address, &program);
    return static_cast<const char*>(program.dli_fbase);
  }();
  return fmt::format("Future::wait at {:#x}", static_cast<const char*>(address) - start);
}

}  // namespace

void real_wait(const Future* future) __asm__("__real__ZNK5braid6Future4waitEv");
void wrapped_wait(const Future* future) __asm__("__wrap__ZNK5braid6Future4waitEv");

void wrapped_wait(const Future* future) {
  const std::string name = name_of_call(__builtin_return_address(0));
  if (Machine::get().is_removed(name)) return;
  callers.push_back(name);
  const auto leave = c10::make_scope_exit([] { callers.pop_back(); });
  real_wait(future);
}

bool takes_effect(const std::string& kind) {
  Machine::get().note_waits({kind});
  Machine::get().note_waits(callers);
  return !Machine::get().is_removed(kind);
}

}  // namespace braid::mock
