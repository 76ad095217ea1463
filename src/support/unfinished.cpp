#include "support/unfinished.h"

#include "support/signals.h"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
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
  remove_on_stop_signals();
}

Unfinished::~Unfinished() {
  if (!kept_) std::remove(path_.c_str());
  const std::scoped_lock lock(unfinished_mutex);
  if (newest_unfinished == this) newest_unfinished = older_;
  for (Unfinished* newer = newest_unfinished; newer != nullptr; newer = newer->older_) {
    if (newer->older_ == this) newer->older_ = older_;
  }
}

void Unfinished::remove_on_stop_signals() {
  for (const int signal : stop_signals()) {
    struct sigaction action{};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = remove_all_and_end;
    // A second signal must not cut the removal short.
    sigfillset(&action.sa_mask);
    sigaction(signal, &action, nullptr);
  }
}

void Unfinished::remove_all_and_end(int signal) {
  for (const Unfinished* entry = newest_unfinished; entry != nullptr; entry = entry->older_) {
    if (!entry->kept_) std::remove(entry->path_.c_str());
  }
  std::signal(signal, SIG_DFL);
  sigset_t only{};
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
  // The first process of a container survives every signal that it does not handle.
  std::_Exit(128 + signal);
}

}  // namespace braid::detail
