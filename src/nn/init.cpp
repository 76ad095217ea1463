#include "nn/init.h"

#include "support/random.h"
#include "torch_internals/threads.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>

namespace braid::detail {
namespace {

// Box and Muller's transform of one draw. A value beyond the cut is drawn again, from the same element's stream.
float truncated_normal(uint64_t element_key, float cut) {
  for (uint64_t attempt = 0;; ++attempt) {
    const uint64_t bits = random_bits(element_key, attempt);
    const float radius = static_cast<float>((bits >> 32) + 1) * 0x1p-32F;
    const float turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
    const float value = std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
    if (cut == 0 || std::abs(value) <= cut) return value;
  }
}

}  // namespace

void fill_box(const at::Tensor& box, at::IntArrayRef offsets, at::IntArrayRef shape, const Init& init, uint64_t key) {
  if (init.std == 0 || box.numel() == 0) {
    box.fill_(init.mean);
    return;
  }
  const bool in_place = box.is_cpu() && box.is_contiguous() && box.scalar_type() == at::kFloat;
  const at::Tensor values = in_place ? box : at::empty(box.sizes(), at::kFloat);
  auto* const data = values.data_ptr<float>();
  const int64_t width = box.dim() == 0 ? 1 : box.size(-1);

  parallel_for(box.numel() / width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t first = 0;  // The global index of the row's first element.
      for (int64_t dim = box.dim() - 1, rest = row * width, stride = 1; dim >= 0; --dim) {
        first += (offsets[dim] + (rest % box.size(dim))) * stride;
        rest /= box.size(dim);
        stride *= shape[dim];
      }
      for (int64_t i = 0; i < width; ++i) {
        const float value = truncated_normal(random_bits(key, first + i), static_cast<float>(init.cut));
        data[(row * width) + i] = static_cast<float>(init.mean + (init.std * value));
      }
    }
  });
  if (!in_place) box.copy_(values);
}

}  // namespace braid::detail
