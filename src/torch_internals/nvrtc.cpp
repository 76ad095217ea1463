#include "torch_internals/nvrtc.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <dlfcn.h>

#include <filesystem>

namespace braid::detail {

void load_nvrtc_builtins() {
  Dl_info libtorch;
  if (dladdr(reinterpret_cast<void*>(&aoti_torch_abi_version), &libtorch) == 0) return;
  const auto packages = std::filesystem::path(libtorch.dli_fname).parent_path() / "../../nvidia";
  std::error_code absent;
  for (const auto& package : std::filesystem::directory_iterator(packages, absent)) {
    for (const auto& library : std::filesystem::directory_iterator(package.path() / "lib", absent)) {
      if (library.path().filename().string().starts_with("libnvrtc-builtins.so.")) {
        dlopen(library.path().c_str(), RTLD_LAZY | RTLD_GLOBAL);
      }
    }
  }
}

}  // namespace braid::detail
