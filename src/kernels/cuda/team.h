#pragma once

// How a kernel's work is dealt to threads.
//
// A *team* is a power of two of threads, its *lanes*, which take one item of work together: a row, or a run of a flat
// tensor. Lane l takes the packs l, l + lanes, and so on, so that neighbouring lanes touch neighbouring memory. A
// kernel is written for the team as a whole, and never sees a thread's index. Lanes communicate only through `reduce`:
// no lane touches memory that another one writes.
//
// A kernel is a struct of arguments with a `grid()` and a call operator, which takes a `Threads`. That type is all that
// differs between a GPU (launch.cu) and the tests' CPU, and has these members:
//
//   index(), teams(), lanes()   this team's number, and the sizes of the grid
//   each_lane(body)             calls body(lane) for each lane
//   reduce(term, combine)       combines term(lane) over the lanes, neighbours first, and gives all lanes the result
//   scratch()                   the team's floats in shared memory
//   read(address), write(address, value)

#include "kernels/cuda/pack.h"

namespace braid::ops::cuda {

inline constexpr int kMostLanes = 512;

struct Grid {
  int64_t teams;
  int lanes;
  int scratch = 0;  ///< The floats of shared memory that each team needs.
};

/// The element type of a kernel's untyped tensors, and whether their rows can be moved in whole, aligned packs.
struct Format {
  bool is_bfloat16;
  bool is_packed;

  /// The grid that gives `teams` teams enough lanes for rows of `width` elements, up to `most_lanes`.
  Grid grid(int64_t teams, int64_t width, int most_lanes = 256) const {
    const int pack = !is_packed ? 1 : kPackBytes / (is_bfloat16 ? 2 : 4);
    int lanes = 1;
    while (lanes < most_lanes && lanes * pack < width) lanes *= 2;
    return {teams, lanes};
  }
};

/// A team that moves N elements at a time, and takes untyped tensors to hold `T`.
template <typename T, int N, typename Threads>
class Team {
 public:
  static constexpr int kPack = N;

  BRAID_DEVICE explicit Team(const Threads& threads) : threads_(threads) {}

  /// Calls `body(item)` for this team's share of `items`.
  template <typename Body>
  BRAID_DEVICE void for_each_item(int64_t items, const Body& body) const {
    for (int64_t item = threads_.index(); item < items; item += threads_.teams()) body(item);
  }

  /// Calls `body(i)` for the first element i of each pack in `size` elements, which N must divide.
  template <typename Body>
  BRAID_DEVICE void for_each(int size, const Body& body) const {
    threads_.each_lane([&](int lane) { walk(lane, size, body); });
  }

  /// Each lane starts from `empty`, and replaces its value by `add(value, i)` for each of its packs. Returns the
  /// combination of all lanes' values. `combine` must be commutative.
  template <typename Value, typename Add, typename Combine>
  BRAID_DEVICE Value reduce(int size, Value empty, const Add& add, const Combine& combine) const {
    const auto of_lane = [&](int lane) {
      Value value = empty;
      walk(lane, size, [&](int i) { value = add(value, i); });
      return value;
    };
    return threads_.reduce(of_lane, combine);
  }

  /// Returns the sum of the elements of the packs `term(i)`.
  template <typename Term>
  BRAID_DEVICE float sum(int size, const Term& term) const {
    return reduce(
        size, 0.0F, [&](float sum, int i) { return sum + sum_of(term(i)); }, [](float a, float b) { return a + b; });
  }

  /// Writes one value for the whole team.
  template <typename Value>
  BRAID_DEVICE void write_once(Value* address, Value value) const {
    threads_.each_lane([&](int lane) {
      if (lane == 0) threads_.write(address, value);
    });
  }

  /// Returns the pack that begins at element `i`.
  template <typename Element>
  BRAID_DEVICE Pack<N> load(const Element* base, int64_t i) const {
    const auto stored = threads_.read(reinterpret_cast<const Stored<Element, N>*>(base + i));
    Pack<N> pack;
    BRAID_UNROLL
    for (int j = 0; j < N; ++j) pack.at[j] = widen(stored.at[j]);
    return pack;
  }
  BRAID_DEVICE Pack<N> load(const void* base, int64_t i) const { return load(static_cast<const T*>(base), i); }
  BRAID_DEVICE Pack<N> load(void* base, int64_t i) const { return load(static_cast<const T*>(base), i); }

  /// Returns the pack as it has been stored, after rounding.
  template <typename Element>
  BRAID_DEVICE Pack<N> store(Element* base, int64_t i, Pack<N> pack) const {
    Stored<Element, N> stored;
    BRAID_UNROLL
    for (int j = 0; j < N; ++j) pack.at[j] = widen(stored.at[j] = narrow<Element>(pack.at[j]));
    threads_.write(reinterpret_cast<Stored<Element, N>*>(base + i), stored);
    return pack;
  }
  BRAID_DEVICE Pack<N> store(void* base, int64_t i, const Pack<N>& pack) const {
    return store(static_cast<T*>(base), i, pack);
  }

 private:
  template <typename Body>
  BRAID_DEVICE void walk(int lane, int size, const Body& body) const {
    for (int i = lane * N; i < size; i += threads_.lanes() * N) body(i);
  }

  const Threads& threads_;
};

/// Calls `body(team)` with the team for `format`.
template <typename Threads, typename Body>
BRAID_DEVICE void with_team(Format format, const Threads& threads, const Body& body) {
  if (format.is_bfloat16) {
    format.is_packed ? body(Team<Bfloat16, 8, Threads>(threads)) : body(Team<Bfloat16, 1, Threads>(threads));
  } else {
    format.is_packed ? body(Team<float, 4, Threads>(threads)) : body(Team<float, 1, Threads>(threads));
  }
}

/// Where the rows of a tensor [outer, inner, width] begin, in elements. The heads of a packed projection lie so.
struct RowStrides {
  uint32_t inner;
  int64_t inner_stride;
  int64_t outer_stride;

  /// A GPU divides 32-bit numbers several times as fast as 64-bit ones.
  BRAID_DEVICE int64_t operator()(int64_t row) const {
    const auto number = static_cast<uint32_t>(row);
    return inner == 1 ? row * outer_stride : (number / inner * outer_stride) + (number % inner * inner_stride);
  }
};

}  // namespace braid::ops::cuda
