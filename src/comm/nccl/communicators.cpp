#include "comm/nccl/communicators.h"

#include <braid/error.h>

#include <future>
#include <thread>

namespace braid::detail {
namespace {

void end_together(const std::vector<BackendPointer>& backends, void (c10d::Backend::*end)(),
                  std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::vector<std::future<void>> endings;
  for (const BackendPointer& backend : backends) {
    std::packaged_task<void()> task([backend, end] { std::invoke(end, *backend); });
    endings.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
  for (const std::future<void>& ending : endings) ending.wait_until(deadline);
}

}  // namespace

void Communicators::add(const BackendPointer& backend) {
  const std::scoped_lock lock(aborting_);
  throw_if_aborted();
  std::erase_if(backends_, [](const auto& known) { return known.expired(); });
  backends_.emplace_back(backend);
}

void Communicators::abort(const std::string& cause) {
  const std::scoped_lock lock(aborting_);
  if (backends_.empty() || aborted_) return;
  cause_ = cause;
  aborted_ = true;
  std::vector<BackendPointer> alive;
  for (const auto& known : backends_) {
    if (BackendPointer backend = known.lock()) alive.push_back(std::move(backend));
  }
  abort_together(alive);
}

void Communicators::throw_if_aborted() const {
  if (aborted_) throw Error("{}", cause_);
}

void Communicators::rely_on(const std::shared_ptr<const Future>& comparison) {
  const std::scoped_lock lock(noting_);
  if (comparisons_.size() == comparisons_.capacity())
    std::erase_if(comparisons_, [](const auto& known) { return known.expired(); });
  comparisons_.push_back(comparison);
}

void Communicators::confirm() {
  std::unique_lock lock(noting_);
  const auto noted = std::exchange(comparisons_, {});
  lock.unlock();
  for (const auto& known : noted) {
    if (const auto comparison = known.lock()) comparison->wait();
  }
}

// An abort ends the kernels at once, and may then take long to free the communicator, which a failing rank can do
// without.
void abort_together(const std::vector<BackendPointer>& backends) {
  end_together(backends, &c10d::Backend::abort, std::chrono::seconds(1));
}

void shut_down_together(const std::vector<BackendPointer>& backends) {
  end_together(backends, &c10d::Backend::shutdown, std::chrono::seconds(10));
}

}  // namespace braid::detail
