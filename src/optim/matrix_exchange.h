#pragma once

// Computes a function of whole matrices, of which each rank holds only boxes.
//
// Rank 0 plans once. It gives each matrix an *owner*: going from the costliest matrix to the cheapest, the holder with
// the least work so far. Each box of the matrix gets a *carrier*: of the ranks that hold the box, the one nearest to
// the owner. An all-to-all takes the boxes from the carriers to the owners, and another takes the results back. That
// runs in rounds, which bound an owner's memory. The other holders of a box have zeros in its place, so an all-reduce
// over each replicated axis then gives every holder the result.

#include <braid/nn/parameter.h>

#include <functional>
#include <set>
#include <vector>

namespace braid::detail {

class MatrixExchange {
 public:
  using Cost = std::function<double(int64_t rows, int64_t columns)>;
  using Function = std::function<at::Tensor(const at::Tensor& matrix)>;

  /// The elements after which an owner's further matrices go into the next round: 128 MB of bfloat16.
  static constexpr int64_t kRoundElements = 1 << 26;

  /// Collective. Each parameter is a matrix or a stack of matrices.
  MatrixExchange(const Parameters& parameters, Group world, const Cost& cost, int64_t round_elements = kRoundElements);

  /// Collective. `boxes` has a contiguous bfloat16 tensor for each parameter, laid out as its `local()` is. Replaces
  /// each by its box of `function`'s results.
  void apply(const Tensors& boxes, const Function& function) const;

  /// A box that this rank carries: that of matrix `index` in its stack of `parameter`.
  struct Carried {
    int owner = 0;
    int64_t parameter = 0;
    int64_t index = 0;
  };

  /// A box of this rank's own `matrix` of the round.
  struct Part {
    int carrier = 0;
    int64_t matrix = 0;
    std::array<int64_t, 2> offsets{};
    std::array<int64_t, 2> sizes{};
  };

  /// One rank's part in a round. The last two lists are in the order of the other rank.
  struct Round {
    std::vector<std::array<int64_t, 2>> shapes;
    std::vector<Carried> carried;
    std::vector<Part> parts;
  };

 private:
  void share_with_replicas(const Tensors& boxes) const;

  Group world_;
  std::vector<Round> rounds_;
  std::set<std::pair<int64_t, int64_t>> carried_;  // The parameter and index of each box that this rank carries.
  std::vector<std::vector<Group>> replicas_;       // For each parameter, the groups along which it is replicated.
};

}  // namespace braid::detail
