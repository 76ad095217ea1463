#pragma once

#include <filesystem>

namespace braid::detail {

/// A file or a folder that this process is making. It is removed when this object is destroyed without `keep`, and also
/// when SIGINT, SIGTERM, SIGHUP or SIGQUIT ends a process that has no handler of its own for that signal.
///
/// A folder is removed only once it is empty, so give each file in it an Unfinished of its own, after the folder's.
class Unfinished {
 public:
  explicit Unfinished(std::filesystem::path path);
  Unfinished(const Unfinished&) = delete;
  Unfinished& operator=(const Unfinished&) = delete;
  ~Unfinished();

  const std::filesystem::path& path() const { return path_; }
  void keep() { kept_ = true; }

 private:
  static void remove_all_and_end(int signal);

  std::filesystem::path path_;
  bool kept_ = false;
  Unfinished* older_ = nullptr;  // The signal handler walks this list, newest first.
};

}  // namespace braid::detail
