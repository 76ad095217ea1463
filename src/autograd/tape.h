#pragma once

// How selective recomputation keeps the results of costly operators. Not part of the public interface.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <deque>
#include <string_view>
#include <vector>

namespace braid::ops::detail {

/// The results of the matrix products, convolutions and attention of one run of a function, for a second run to take.
class Tape {
 public:
  /// Runs `function`, and keeps those results.
  void record(c10::function_ref<void()> function);
  /// Runs `function` again, handing it the kept results.
  void replay(c10::function_ref<void()> function);

 private:
  friend std::vector<at::Tensor> taped(std::string_view name, c10::function_ref<std::vector<at::Tensor>()> compute);

  struct Entry {
    std::string_view name;
    std::vector<at::Tensor> results;
  };

  std::deque<Entry> entries_;
  bool recording_ = false;
};

/// Whether to keep the result of a fused linear layer. One that widens so much, as a gated MLP's first does, would be
/// half of all that a block keeps.
constexpr bool is_worth_taping(int64_t inputs, int64_t outputs) { return outputs <= 4 * inputs; }

/// Marks a costly computation, below autograd. `name` must outlive every tape. With no tape running, calls `compute`.
std::vector<at::Tensor> taped(std::string_view name, c10::function_ref<std::vector<at::Tensor>()> compute);

}  // namespace braid::ops::detail
