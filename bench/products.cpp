// Prints, as JSON, the FLOP/s of each library's matrix product at the sizes of a linear layer, on several cores at
// once.
//
//   bench_products IN OUT float32|bfloat16 CORES

#include <braid/ops/allocator.h>

#include "ops/cpu_kernels.h"
#include "timing.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fmt/ranges.h>

#include <barrier>
#include <future>
#include <map>
#include <string>

namespace {

struct Sizes {
  int64_t rows, in, out;
  at::ScalarType dtype;
};

/// Makes the tensors for some products of `Sizes`, and returns a function that computes them and returns their number.
using Library = std::function<std::function<int()>(const Sizes&)>;

/// A linear layer's three products: forward, the input's gradient and the weight's.
template <typename Multiply>
Library three_products(Multiply multiply) {
  return [=](const Sizes& sizes) {
    const auto x = at::randn({2, sizes.rows, sizes.in}, sizes.dtype).unbind();
    const auto y = at::randn({2, sizes.rows, sizes.out}, sizes.dtype).unbind();
    const auto w = at::randn({2, sizes.out, sizes.in}, sizes.dtype).unbind();
    return [=] {
      multiply(y[0], x[0], w[0].t());
      multiply(x[1], y[1], w[0]);
      multiply(w[1], y[1].t(), x[0]);
      return 3;
    };
  };
}

c10::IValue call(const char* name, std::vector<c10::IValue> stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&stack);
  return stack.front();
}

/// oneDNN's best case: the forward product alone, with a weight that was packed beforehand.
std::function<int()> onednn_with_a_packed_weight(const Sizes& sizes) {
  const at::Tensor x = at::randn({sizes.rows, sizes.in}, sizes.dtype);
  const c10::IValue weight =
      call("mkldnn::_reorder_linear_weight", {at::randn({sizes.out, sizes.in}, sizes.dtype), sizes.rows});
  return [=] {
    call("mkldnn::_linear_pointwise", {x, weight, {}, "none", c10::List<std::optional<at::Scalar>>(), {}});
    return 1;
  };
}

double rate_on_this_core(const Library& library, const Sizes& sizes, std::barrier<>& start) {
  constexpr double kSeconds = 0.25;
  at::set_num_threads(1);
  const auto compute = library(sizes);
  compute();
  start.arrive_and_wait();
  double products = 0;
  double seconds = 0;
  while (seconds < kSeconds) seconds += braid::bench::seconds([&] { products += compute(); });
  return 2 * products * static_cast<double>(sizes.rows * sizes.in * sizes.out) / seconds;
}

double rate_on(int cores, const Library& library, const Sizes& sizes) {
  std::barrier start(cores);
  std::vector<std::future<double>> rates;
  for (int core = 0; core < cores; ++core)
    rates.push_back(std::async(std::launch::async, rate_on_this_core, library, sizes, std::ref(start)));
  double total = 0;
  for (auto& rate : rates) total += rate.get();
  return total;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 4 || (arguments[2] != "float32" && arguments[2] != "bfloat16")) {
    fmt::print(stderr, "usage: bench_products IN OUT float32|bfloat16 CORES\n");
    return 2;
  }
  braid::ops::use_caching_allocator();
  braid::ops::simd_target();  // Follows ATEN_CPU_CAPABILITY.
  const auto dtype = arguments[2] == "float32" ? at::kFloat : at::kBFloat16;
  std::map<std::string, Library> libraries{{"braid", three_products([](auto output, auto left, auto right) {
                                              braid::ops::detail::tiled_product(output, left, right, {});
                                            })}};
  libraries["at::mm"] = three_products([](auto output, auto left, auto right) { at::mm_out(output, left, right); });
  if (at::hasMKLDNN()) libraries["oneDNN"] = onednn_with_a_packed_weight;
  std::vector<std::string> entries;
  for (const auto& [name, library] : libraries) {
    double best = 0;
    for (const int64_t rows : {512, 2048})
      best = std::max(best, rate_on(std::stoi(arguments[3]), library,
                                    {rows, std::stoi(arguments[0]), std::stoi(arguments[1]), dtype}));
    entries.push_back(fmt::format(R"("{}": {})", name, best));
  }
  fmt::print("{{{}}}\n", fmt::join(entries, ", "));
}
