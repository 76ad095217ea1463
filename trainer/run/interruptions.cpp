#include "run/interruptions.h"

#include <braid/comm/control.h>

#include "run/stop_signal.h"

#include <ATen/ATen.h>

namespace braid::train {

void Interruptions::guard(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    if (!error_) error_ = std::current_exception();
  }
}

bool Interruptions::agree(bool votes) {
  const at::Tensor counts = at::tensor({int32_t{error_ != nullptr}, int32_t{asked_to_stop()}, int32_t{votes}});
  world_.all_reduce(counts).wait();
  const auto* const count = counts.const_data_ptr<int32_t>();
  failed_ |= count[0] > 0;
  stopping_ |= failed_ || count[1] > 0;
  return count[2] > 0;
}

void Interruptions::rethrow() const {
  run_on_all_ranks(world_, [this] {
    if (error_) std::rethrow_exception(error_);
  });
}

}  // namespace braid::train
