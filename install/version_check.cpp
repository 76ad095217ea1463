// Gives a program that links libbraid.so one clear message if it meets another LibTorch.
//
// A constructor would be too late: the loader binds the symbols of all libraries first, and stops at one that the other
// LibTorch lacks. But the loader binds a library's symbols before those of the libraries that need it, and calls the
// resolver of an indirect function as it does so. So the check is such a resolver, in a library that libbraid.so needs.

#include "libtorch_version.h"

extern "C" {

[[gnu::weak]] braid::install::VersionFunction aoti_torch_abi_version;

static void do_nothing() {}

[[gnu::used]] static void (*check_version())() {
  braid::install::expect_version(aoti_torch_abi_version, "the LibTorch that this program has loaded",
                                 "its lib/ in LD_LIBRARY_PATH");
  return do_nothing;
}

[[gnu::ifunc("check_version"), gnu::visibility("hidden")]] void checked();

// The call makes the loader resolve the function.
void braid_check_version() { checked(); }
}
