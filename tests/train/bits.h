#pragma once

#include "run/trainer.h"
#include "support/checksum.h"

#include <map>
#include <mutex>

namespace braid::test {

/// The losses and norms of a run's steps, and a checksum of each parameter after them.
class Bits {
 public:
  void take_steps(train::Trainer& trainer, const Group& world, int steps) {
    for (int step = 0; step < steps; ++step) {
      const train::Metrics metrics = trainer.step();
      if (world.rank() == 0)
        note(fmt::format("step {}", metrics.step), fmt::format("{:a} {:a}", metrics.loss, metrics.grad_norm));
    }
    for (const Parameter& parameter : trainer.parameters()) {
      const at::Tensor whole = parameter.gather(parameter.local()).cpu();
      note(parameter.name(), detail::checksum({static_cast<const char*>(whole.const_data_ptr()), whole.nbytes()}));
    }
  }

  const std::map<std::string, std::string>& texts() const { return texts_; }

 private:
  void note(const std::string& name, std::string text) {
    const std::scoped_lock lock(mutex_);
    texts_[name] = std::move(text);
  }

  std::mutex mutex_;
  std::map<std::string, std::string> texts_;
};

}  // namespace braid::test
