#pragma once

#include <filesystem>

namespace braid::detail {

/// A file or a folder that this process is making. It is removed when this object is destroyed without `keep`, and also
/// when one of the `stop_signals` ends a process that has no handler of its own for that signal.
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

  /// Makes `remove_all_and_end` the handler of each stop signal that is neither handled nor ignored.
  static void remove_on_stop_signals();
  /// Removes all that is unfinished, and ends the process by `signal`. For signal handlers.
  [[noreturn]] static void remove_all_and_end(int signal);

 private:
  std::filesystem::path path_;
  bool kept_ = false;
  Unfinished* older_ = nullptr;  // The signal handler walks this list, newest first.
};

}  // namespace braid::detail
