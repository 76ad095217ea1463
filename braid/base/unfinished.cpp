#include <braid/base/unfinished.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>

namespace braid::detail {
namespace {

std::mutex unfinished_mutex;
std::atomic<Unfinished*> newest_unfinished = nullptr;

}  // namespace

Unfinished::Unfinished(std::filesystem::path path) : path_(std::move(path)) {
  const std::scoped_lock lock(unfinished_mutex);
  older_ = newest_unfinished;
  newest_unfinished = this;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    struct sigaction action{};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
      std::signal(signal, remove_all_and_end);
  }
}

Unfinished::~Unfinished() {
  if (!kept_) std::remove(path_.c_str());
  const std::scoped_lock lock(unfinished_mutex);
  if (newest_unfinished == this) newest_unfinished = older_;
  for (Unfinished* newer = newest_unfinished; newer != nullptr; newer = newer->older_) {
    if (newer->older_ == this) newer->older_ = older_;
  }
}

void Unfinished::remove_all_and_end(int signal) {
  for (const Unfinished* entry = newest_unfinished; entry != nullptr; entry = entry->older_) {
    if (!entry->kept_) std::remove(entry->path_.c_str());
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace braid::detail
