#pragma once

// Selective recomputation keeps the results of costly operators on a tape, and recomputes only the cheap operators.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <deque>
#include <string_view>
#include <vector>

namespace braid::ops::detail {

/// How a tape keeps results that later operators may change in place.
enum class Keeping : uint8_t {
  Aliases,  ///< It keeps the results themselves, and computes them again if their versions have changed.
  Copies,   ///< For ATen's operators, since `matmul` and LSTM cells hide such changes from the version counter.
};

/// Holds the results of a function's matrix products, convolutions and attention, so that a second run can skip them.
class Tape {
 public:
  using Compute = c10::function_ref<std::vector<at::Tensor>()>;

  Tape() = default;
  /// A tape that keeps only the results of operators whose names contain `word`.
  explicit Tape(std::string_view word) : word_(word) {}

  /// Runs `function`, and keeps the results of its costly operators.
  void record(c10::function_ref<void()> function);
  /// Runs `function` again. Its costly operators return the kept results instead of computing.
  void replay(c10::function_ref<void()> function);

 private:
  friend std::vector<at::Tensor> taped(std::string_view name, Compute compute, Keeping keeping);

  struct Entry {
    std::string_view name;
    std::vector<at::Tensor> results;
    int64_t versions = 0;  ///< The sum of the results' versions when they were computed.
  };

  std::string_view word_;
  std::deque<Entry> entries_;
  bool recording_ = false;
};

/// Whether a tape should keep the result of `ops::linear`. A result that is over four times as wide as its input, such
/// as a gated MLP's first, would be half of all that a block keeps.
constexpr bool is_worth_taping(int64_t inputs, int64_t outputs) { return outputs <= 4 * inputs; }

/// Marks a costly computation, below autograd. `name` must outlive every tape. With no tape running, calls `compute`.
std::vector<at::Tensor> taped(std::string_view name, Tape::Compute compute, Keeping keeping = Keeping::Aliases);

}  // namespace braid::ops::detail
