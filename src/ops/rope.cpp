#include <braid/error.h>
#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

at::Tensor rope_op(const at::Tensor& input, const at::Tensor& table) {
  expect_layout("rope's input", input, input.dim() == 4, "[batch, seq, heads, head_dim]");
  if (!table.defined()) throw UsageError("rope's table is undefined; make one with RopeTable::rows");
  check_rope_table(table, input);
  const Kernels* kernels = kernels_for(input);
  if (kernels == nullptr) return plain::rope(input, table);
  Recording recording("RopeBackward", input);
  return recording.finish(kernels->rope(input, table, /*inverse=*/false), {table},
                          [kernels](Backward& node, const at::Tensor& grad) {
                            return Gradients{kernels->rope(grad, node.saved(0), /*inverse=*/true)};
                          });
}

TORCH_LIBRARY_FRAGMENT(braid, library) { library.def("rope(Tensor input, Tensor table) -> Tensor", rope_op); }

}  // namespace
}  // namespace detail

at::Tensor rope(const at::Tensor& input, const at::Tensor& table) {
  return detail::dispatch<detail::rope_op>("braid::rope", input, table);
}

}  // namespace braid::ops
