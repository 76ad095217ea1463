// joining_rank FILE RANK SIZE ADDRESS [INTERFACE]: a rank of a program that has its own FileStore and its own Gloo
// group at ADDRESS. It joins through each of them, and prints the backend and the gradients' error of each group.

#include <braid/comm/join.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/launch/program.h>

#include "tests/comm/users_group.h"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/torch.h>

namespace braid::test {
namespace {

void compare_with_one_process(const char* way, const Group& group) {
  torch::manual_seed(0);
  const at::Tensor inputs = at::randn({group.size(), 4, 5});
  torch::nn::Linear model(5, 3);
  const Tensors expected = torch::autograd::grad({model(inputs).tanh().mean()}, model->parameters());
  DataParallel ddp(model, group);
  ddp(inputs[group.rank()]).tanh().mean().backward();
  double error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error = std::max(error, (model->parameters()[i].grad() - expected[i]).abs().max().item<double>());
  }
  fmt::print("{} {} {} {}\n", way, group.size(), to_string(group.backend()), error);
}

int join_in_every_way(const std::vector<std::string>& arguments) {
  const int rank = std::stoi(arguments.at(1));
  const int size = std::stoi(arguments.at(2));
  const InitOptions options{.timeout = std::chrono::seconds(60), .interface = arguments.size() > 4 ? arguments[4] : ""};
  const auto store = c10::make_intrusive<c10d::FileStore>(arguments.at(0), size);
  const Group world = init_from_store(store, rank, size, options);
  compare_with_one_process("store", world);

  const auto gloo = users_gloo(store, "all", rank, size, arguments.at(3));
  compare_with_one_process("backend", init_from_process_group(*gloo, options));
  compare_with_one_process("broadcast", init_from_broadcast(broadcast_of(gloo), rank, size, options));

  const int color = rank % 2;
  const int members = (size + 1 - color) / 2;
  c10d::ProcessGroup subgroup(store, rank / 2, members);
  subgroup.setBackend(at::kCPU, c10d::ProcessGroup::BackendType::GLOO,
                      users_gloo(store, fmt::format("half-{}", color), rank / 2, members, arguments.at(3)));
  const Group half = init_from_process_group(subgroup, options);
  compare_with_one_process("subgroup", half);
  for (int other = 0; other < size; ++other) {
    if (half.includes(world, other) != (other % 2 == color)) throw Error("`includes` is wrong of rank {}", other);
  }

  Tensors count{at::ones({1})};
  gloo->allreduce(count)->wait();
  if (count[0].item<int>() != size) throw Error("the program's own group has counted {}", count[0].item<int>());
  world.barrier().wait();
  return 0;
}

}  // namespace
}  // namespace braid::test

int main(int count, char** arguments) {
  return braid::run_program([&] { return braid::test::join_in_every_way({arguments + 1, arguments + count}); });
}
