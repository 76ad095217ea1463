// Attention's working copies of its heads, which are float32, rotated, and padded with zeros to multiples of kSide.
// Highway includes this once for each target, which is what the unusual guard allows.
#if defined(BRAID_OPS_CPU_HEADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRAID_OPS_CPU_HEADS_INL_H
#undef BRAID_OPS_CPU_HEADS_INL_H
#else
#define BRAID_OPS_CPU_HEADS_INL_H
#endif

#include "kernels/cpu/attention.h"
#include "kernels/cpu/tiles-inl.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

HWY_BEFORE_NAMESPACE();
namespace braid::ops::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlock = 64;
// Rows are a line of the cache longer than a power of two, so that a column does not crowd into a few of its sets.
inline constexpr int64_t kQueryStride = kBlock + kSide;

template <int64_t Value>
using Fixed = std::integral_constant<int64_t, Value>;

using ByPosition = Strided<float*, int64_t, Fixed<1>>;           // One position to a row.
using ByQuery = Strided<float*, Fixed<kQueryStride>, Fixed<1>>;  // One query of the block to a column.

constexpr int64_t padded(int64_t size) { return round_up(size, kSide); }

template <typename Rows>
void clear(Rows matrix, int64_t rows) {
  std::fill_n(matrix.data, rows * matrix.row_stride, 0.0F);
}

/// `count` consecutive positions, and the query head that is being read or written there.
struct Run {
  int64_t first;
  int64_t count;
  int64_t head = 0;
};

/// The memory of the working copies of heads of one width, and the ways in and out.
class Workspace {
 public:
  static Workspace for_queries(const Attention& problem) {
    return {problem.head_dim, problem.rope_table + problem.query_offset() * problem.rotated, problem.rotated};
  }
  static Workspace for_keys(const Attention& problem) {
    return {problem.head_dim, problem.rope_table, problem.rotated};
  }
  /// For the outputs too.
  static Workspace for_values(const Attention& problem) { return {problem.value_dim, nullptr, 0}; }

  int64_t width() const { return width_; }

  ByPosition by_position(int64_t positions) {
    const int64_t stride = width_ | kSide;
    return {allocate(padded(positions) * stride), stride};
  }
  ByQuery by_query(int64_t rows) { return {allocate(rows * kQueryStride)}; }

  HWY_NOINLINE void read(ByPosition to, Heads<Source> from, Run run, bool rotated = false, float scale = 1) const {
    if (width_ != head_dim_ || run.count % kSide != 0) clear(to, padded(run.count));
    with_type(from.at(run.first, run.head), [&](const auto* first) BRAID_SIMD {
      for (int64_t i = 0; i < run.count; ++i) {
        prefetch(first, (i + kRowsAhead) * from.position_stride, head_dim_);
        convert_row(first + i * from.position_stride, to.at(i), head_dim_);
        if (rotated) rotate_in_place(to.at(i), run.first + i, 1, scale);
      }
    });
  }

  /// With `rotated`, this and `add` overwrite `from`.
  HWY_NOINLINE void write(Heads<Target> to, ByPosition from, Run run, bool rotated = false, float scale = 1) const {
    if (!to.data) return;
    with_type(to.at(run.first, run.head), [&](auto* first) BRAID_SIMD {
      for (int64_t i = 0; i < run.count; ++i) {
        prefetch(first, (i + kRowsAhead) * to.position_stride, head_dim_);
        if (rotated) rotate_in_place(from.at(i), run.first + i, -1, scale);
        convert_row(from.at(i), first + i * to.position_stride, head_dim_);
      }
    });
  }

  /// Adds to the float32 `to` what `write` would write there.
  void add(Heads<Target> to, ByPosition from, Run run, bool rotated = false, float scale = 1) const {
    if (!to.data) return;
    // In a pass of its own, so that no compiler fuses the scaling with the addition.
    if (rotated) write({from.data, from.row_stride, 0}, from, run, rotated, scale);
    for (int64_t i = 0; i < run.count; ++i) {
      float* total = to.at(run.first + i, run.head).as<float>();
      for_slices(head_dim_, [&](Slice at) BRAID_SIMD { at.store(at.load(total) + at.load(from.at(i)), total); });
    }
  }

 private:
  static constexpr int64_t kRowsAhead = 16;

  Workspace(int64_t head_dim, const float* rope_table, int64_t rotated)
      : head_dim_(head_dim), width_(padded(head_dim)), rope_table_(rope_table), rotated_(rotated) {}

  HWY_INLINE void rotate_in_place(float* head, int64_t position, float direction, float scale) const {
    rotate(head, rope_table_ + position * rotated_, rotated_, direction, scale, head, head_dim_);
  }

  float* allocate(int64_t size) { return buffers_.emplace_back(allocate_floats(size)).get(); }

  int64_t head_dim_;
  int64_t width_;
  const float* rope_table_;
  int64_t rotated_;
  std::vector<Floats> buffers_;
};

}  // namespace braid::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
