#pragma once

// Kernels over many tensors at once. The list of tensors travels in the kernel's arguments, which may take 32 KB. Each
// tensor is cut into *runs* of one length, and a team takes a run, so that large and small tensors share the GPU
// evenly.

#include "kernels/arguments.h"
#include "kernels/cuda/team.h"

namespace braid::ops::cuda {

inline constexpr int kRun = 1 << 13;

inline int64_t runs_in(int64_t size) { return (size + kRun - 1) / kRun; }

/// The length of run number `run` of `size` elements.
BRAID_DEVICE int run_length(int64_t size, int64_t run) {
  const int64_t rest = size - (run * kRun);
  return rest < kRun ? static_cast<int>(rest) : kRun;
}

template <typename Entry, int Capacity>
struct List {
  int count = 0;
  int64_t firsts[Capacity + 1] = {};  ///< The number of each entry's first team, and then the number of teams.
  Entry entries[Capacity];

  bool is_full() const { return count == Capacity; }

  void add(const Entry& entry, int64_t runs) {
    entries[count] = entry;
    firsts[count + 1] = firsts[count] + runs;
    ++count;
  }

  Grid grid() const { return {firsts[count], 256}; }

  /// Calls `body(entry, run)` with the entry and the run that are `team`'s.
  template <typename Body>
  BRAID_DEVICE void visit(int64_t team, const Body& body) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (firsts[middle] <= team ? low : high) = middle;
    }
    body(entries[low], team - firsts[low]);
  }
};

/// Calls `body(team, first, size)` twice, for the elements [first, first + size) of a run: for those that fill packs of
/// N, if all `addresses` are aligned, and for the others one by one.
template <int N, typename Threads, typename Body, typename... Addresses>
BRAID_DEVICE void in_packs(const Threads& threads, int size, const Body& body, Addresses... addresses) {
  const int packed = (reinterpret_cast<uintptr_t>(addresses) | ...) % kPackBytes == 0 ? size / N * N : 0;
  if (packed > 0) body(Team<float, N, Threads>(threads), 0, packed);
  if (packed < size) body(Team<float, 1, Threads>(threads), packed, size - packed);
}

struct CopyEntry {
  enum class Kind : uint8_t { Bytes, ToBfloat16, ToFloat };

  Kind kind;
  int64_t width;  ///< The length of a row. For `Bytes`, the width and the strides count bytes.
  int64_t runs_in_row;
  const void* from;
  int64_t from_stride;
  void* to;
  int64_t to_stride;
};

/// Copies matrices whose rows are contiguous, and casts them on the way. FSDP casts its shards into the buffer of an
/// all-gather so, and collectives pack and unpack their lists.
struct Copy : List<CopyEntry, 64> {
  static constexpr const char* kName = "copy";

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    visit(threads.index(), [&](const CopyEntry& entry, int64_t run) {
      if (entry.kind == CopyEntry::Kind::Bytes) copy<uint8_t, uint8_t>(threads, entry, run);
      if (entry.kind == CopyEntry::Kind::ToBfloat16) copy<float, Bfloat16>(threads, entry, run);
      if (entry.kind == CopyEntry::Kind::ToFloat) copy<Bfloat16, float>(threads, entry, run);
    });
  }

  template <typename From, typename To, typename Threads>
  static BRAID_DEVICE void copy(const Threads& threads, const CopyEntry& entry, int64_t run) {
    const int64_t row = run / entry.runs_in_row;
    const int64_t in_row = run % entry.runs_in_row;
    const From* const from = static_cast<const From*>(entry.from) + (row * entry.from_stride) + (in_row * kRun);
    To* const to = static_cast<To*>(entry.to) + (row * entry.to_stride) + (in_row * kRun);
    const auto body = [&]<int N>(const Team<float, N, Threads>& team, int first, int size) {
      team.for_each(size, [&](int i) {
        if constexpr (sizeof(To) == 1) {
          using Bytes = Stored<uint8_t, N>;
          threads.write(reinterpret_cast<Bytes*>(to + first + i),
                        threads.read(reinterpret_cast<const Bytes*>(from + first + i)));
        } else {
          team.store(to, first + i, team.load(from, first + i));
        }
      });
    };
    in_packs<sizeof(To) == 1 ? kPackBytes : kPackBytes / 2>(threads, run_length(entry.width, in_row), body, from, to);
  }
};

struct SquaresEntry {
  const float* values;
  int64_t size;
};

/// Writes the sum of each run's squares. These `sums` add up to the square of the gradient's norm, in a fixed order.
struct SumOfSquares : List<SquaresEntry, 320> {
  static constexpr const char* kName = "sum_of_squares";

  double* sums;

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    visit(threads.index(), [&](const SquaresEntry& entry, int64_t run) {
      const float* const values = entry.values + (run * kRun);
      double sum = 0;
      const auto body = [&](const auto& team, int first, int size) {
        sum += team.sum(size, [&](int i) {
          const auto x = team.load(values, first + i);
          return x * x;
        });
      };
      in_packs<4>(threads, run_length(entry.size, run), body, values);
      Team<float, 1, Threads>(threads).write_once(sums + threads.index(), sum);
    });
  }
};

struct AdamWEntry {
  float* param;
  const float* grad;
  float* exp_avg;
  float* exp_avg_sq;
  int64_t size;
  AdamWFactors factors;
};

/// Clips the gradients by their `grad_scale`, and takes a step of AdamW. The operations and their order are those of
/// the CPU's kernel, so that an optimiser that is offloaded to the host gives the same bits.
struct AdamW : List<AdamWEntry, 320> {
  static constexpr const char* kName = "adamw";

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    visit(threads.index(), [&](const AdamWEntry& entry, int64_t run) {
      const auto body = [&](const auto& team, int first, int size) {
        team.for_each(size, [&](int i) { update(team, entry, (run * kRun) + first + i); });
      };
      in_packs<4>(threads, run_length(entry.size, run), body, entry.param, entry.grad, entry.exp_avg, entry.exp_avg_sq);
    });
  }

  template <typename Team>
  static BRAID_DEVICE void update(const Team& team, const AdamWEntry& entry, int64_t i) {
    const AdamWFactors& factors = entry.factors;
    const auto grad = team.load(entry.grad, i) * factors.grad_scale;
    const auto old_mean = team.load(entry.exp_avg, i);
    const auto old_square = team.load(entry.exp_avg_sq, i);
    const auto param = team.load(entry.param, i);
    const auto mean = multiply_add(grad - old_mean, factors.one_minus_beta1, old_mean);
    const auto square = multiply_add(grad * factors.one_minus_beta2, grad, old_square * factors.beta2);
    const auto direction =
        map([&](float m, float v) { return m / fmaf(sqrtf(v), factors.deviation_scale, factors.eps); }, mean, square);
    team.store(entry.exp_avg, i, mean);
    team.store(entry.exp_avg_sq, i, square);
    team.store(entry.param, i, multiply_add(direction, -factors.step_size, param * factors.decay));
  }
};

}  // namespace braid::ops::cuda
