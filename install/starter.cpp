// The installed bin/braid. It finds LibTorch, checks its version, and only then loads the program, which is
// lib/braid/libbraid_program.so. It needs only the C library, since LibTorch may bring a C++ library of its own.

#include "libtorch_version.h"

#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

using braid::install::refuse;

struct Path {
  Path() = default;
  explicit Path(std::string_view folder, const char* name = "") {
    snprintf(text, sizeof(text), "%.*s%s", static_cast<int>(folder.size()), folder.data(), name);
  }

  explicit operator bool() const { return text[0] != 0; }
  bool exists() const { return access(text, F_OK) == 0; }

  /// The folder that holds the file, with all links followed. Empty if there is no such file.
  Path real_folder() const {
    Path real;
    if (realpath(text, real.text) == nullptr) return {};
    *strrchr(real.text, '/') = 0;
    return real;
  }

  char text[PATH_MAX] = "";
};

const char* variable(const char* name) { return getenv(name) != nullptr ? getenv(name) : ""; }

/// The folder of LibTorch's libraries, if that is `folder` or its lib/.
Path libraries_in(std::string_view folder) {
  if (folder.empty()) return {};
  if (Path(folder, "/lib/libtorch_cpu.so").exists()) return Path(folder, "/lib/libtorch_cpu.so").real_folder();
  return Path(folder, "/libtorch_cpu.so").real_folder();
}

Path libraries_of_python() {
  // Without the current folder, which Python would search first.
  FILE* const python = popen(  // NOLINT(bugprone-command-processor)
      "python3 -c 'import sys; del sys.path[0]; import importlib.util as u; print(u.find_spec(\"torch\").origin)' "
      "2> /dev/null",
      "r");
  if (python == nullptr) return {};
  Path module;
  char* const name = fgets(module.text, sizeof(module.text), python) != nullptr ? strrchr(module.text, '/') : nullptr;
  pclose(python);
  return name != nullptr ? libraries_in({module.text, name}) : Path();
}

Path find_libtorch(const Path& prefix) {
  if (const std::string_view root = variable("LibTorch_ROOT"); !root.empty()) {
    if (const Path found = libraries_in(root)) return found;
    refuse({"LibTorch_ROOT is '", root,
            "', which has no lib/libtorch_cpu.so. Set it to the folder of LibTorch " BRAID_LIBTORCH});
  }
  for (const char* rest = variable("LD_LIBRARY_PATH"); *rest != 0; rest += strspn(rest, ":")) {
    const size_t size = strcspn(rest, ":");
    if (const Path found = libraries_in({rest, size})) return found;
    rest += size;
  }
  for (const Path& folder : {prefix, Path(prefix.text, "/../torch"), Path(BRAID_BUILT_WITH)}) {
    if (const Path found = libraries_in(folder.text)) return found;
  }
  if (const Path found = libraries_of_python()) return found;
  if (const Path found = libraries_in(variable("CONDA_PREFIX"))) return found;
  refuse({"this braid needs LibTorch " BRAID_LIBTORCH ", and has found none. Set LibTorch_ROOT to its folder, or "
          "activate an environment with `pip install torch==" BRAID_LIBTORCH "`"});
}

void* load(const Path& library, int flags) {
  void* const handle = dlopen(library.text, flags);
  if (handle == nullptr) refuse({"cannot load ", library.text, ": ", dlerror()});
  return handle;
}

}  // namespace

int main(int argc, char** argv) {
  const Path prefix = Path("/proc/self/exe").real_folder().real_folder();
  const Path libtorch = find_libtorch(prefix);

  // The C++ library comes first, so that its symbols come before the copies that some builds of LibTorch export.
  Path standard_library(libtorch.text, "/libstdc++.so.6");
  if (!standard_library.exists()) standard_library = Path(prefix.text, "/lib/braid/libstdc++.so.6");
  if (!standard_library.exists()) standard_library = Path("libstdc++.so.6");
  load(standard_library, RTLD_LAZY | RTLD_GLOBAL);

  load(Path(libtorch.text, "/libc10.so"), RTLD_LAZY);
  void* const version = dlsym(load(Path(libtorch.text, "/libtorch_cpu.so"), RTLD_LAZY), "aoti_torch_abi_version");
  braid::install::expect_version(reinterpret_cast<braid::install::VersionFunction*>(version),
                                 Path("the one in ", libtorch.text).text, "its folder in LibTorch_ROOT");
  load(Path(libtorch.text, "/libtorch.so"), RTLD_LAZY);

  void* const program = dlopen(Path(prefix.text, "/lib/braid/libbraid_program.so").text, RTLD_NOW | RTLD_GLOBAL);
  if (program == nullptr) {
    refuse({"cannot load the program with the LibTorch in ", libtorch.text, ": ", dlerror(),
            ". Keep lib/ beside bin/, and use the kind of LibTorch " BRAID_LIBTORCH
            " that braid was built for, with or "
            "without CUDA; or " BRAID_REINSTALL});
  }
  return reinterpret_cast<int (*)(int, char**)>(dlsym(program, "main"))(argc, argv);
}
