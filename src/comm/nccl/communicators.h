#pragma once

#include <braid/comm/future.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace braid::detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// The NCCL communicators of all of a rank's groups, which fail together. Any thread may use them.
///
/// A kernel of NCCL's spins until its peers come, and holds up every call that waits for the GPU, the process's exit
/// among them. Only an abort ends such a kernel, and it leaves garbage in the kernel's outputs. So a rank that fails
/// aborts all of its communicators before it reports, and starts no operation after that, not even on the CPU.
class Communicators {
 public:
  void add(const BackendPointer& backend);

  /// Aborts every communicator, unless that has been done. The call returns within a second.
  void abort(const std::string& cause);
  bool aborted() const { return aborted_; }
  /// Throws an Error with the cause of the abort, if there has been one.
  void throw_if_aborted() const;

  /// Notes the comparison of the ranks' calls for an operation whose result is now in use.
  void rely_on(const std::shared_ptr<const Future>& comparison);
  /// Waits for those of the noted comparisons that still exist, and throws if the ranks disagree in one.
  void confirm();

 private:
  std::mutex aborting_;
  std::vector<c10::weak_intrusive_ptr<c10d::Backend>> backends_;
  std::string cause_;
  std::atomic<bool> aborted_ = false;

  std::mutex noting_;
  std::vector<std::weak_ptr<const Future>> comparisons_;
};

/// Each of these ends the backends all at once, since one may block until another has come. Neither throws, and each
/// stops waiting after a while: an abort after a second, and a shutdown, which may wait for the other ranks, after ten.
void abort_together(const std::vector<BackendPointer>& backends);
void shut_down_together(const std::vector<BackendPointer>& backends);

}  // namespace braid::detail
