// Times the shared-memory backend beside Gloo on two ranks. The two take turns, so both meet the same noise.

#include <braid/comm/init.h>
#include <braid/launch/launch.h>

#include "timing.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <array>

namespace {

using braid::Group;
using braid::Operation;

double seconds_for_one(const Group& group, Operation operation, const at::Tensor& whole, const at::Tensor& part) {
  const int64_t repeats = std::clamp<int64_t>((1 << 21) / whole.numel(), 1, 50);
  group.barrier().wait();
  return braid::bench::seconds([&] {
           for (int64_t i = 0; i < repeats; ++i) {
             if (operation == Operation::AllReduce) group.all_reduce(whole).wait();
             if (operation == Operation::ReduceScatter) group.reduce_scatter(part, whole).wait();
             if (operation == Operation::AllGather) group.all_gather(whole, part).wait();
           }
         }) /
         static_cast<double>(repeats);
}

}  // namespace

int main() {
  if (!braid::launched()) return braid::launch(2, {"/proc/self/exe"});
  const std::array groups = {braid::init({.backend = braid::Backend::Shm}),
                             braid::init({.backend = braid::Backend::Gloo})};
  std::string table = "| Whole tensor | all-reduce | reduce-scatter | all-gather |\n|---|---|---|---|\n";
  for (int64_t kilobytes = 1; kilobytes <= 64 << 10; kilobytes *= 4) {
    const at::Tensor whole = at::zeros({kilobytes << 8});
    const at::Tensor part = at::zeros({whole.numel() / 2});
    table += kilobytes < 1024 ? fmt::format("| {} KB |", kilobytes) : fmt::format("| {} MB |", kilobytes >> 10);
    for (const Operation operation : {Operation::AllReduce, Operation::ReduceScatter, Operation::AllGather}) {
      std::array<std::vector<double>, 2> times;
      for (int turn = 0; turn < 2 * 9; ++turn)
        times[turn % 2].push_back(seconds_for_one(groups[turn % 2], operation, whole, part));
      const double shm = braid::bench::median(times[0]);
      table += fmt::format(" {:.1f} µs, {:.1f}× |", 1e6 * shm, braid::bench::median(times[1]) / shm);
    }
    table += '\n';
  }
  if (groups[0].rank() == 0) fmt::print("Shared memory's time, and its speed over Gloo's\n\n{}", table);
}
