#pragma once

#include <braid/error.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace braid::test {

/// A new, empty folder that is removed with all that it holds.
class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "braid-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw Error("cannot create '{}'", name);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace braid::test
