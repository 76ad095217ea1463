// early_leaver BACKEND FILE, on three ranks. Rank 0, which hosts the store, ends at once. The other two keep talking
// when FILE exists.

#include <braid/comm/init.h>

#include <ATen/ATen.h>

#include <filesystem>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const braid::Group world =
      braid::init({.backend = std::string_view(argv[1]) == "gloo" ? braid::Backend::Gloo : braid::Backend::Shm});
  const braid::Group rest = world.split(world.rank() == 0 ? 0 : 1, "rest");
  if (world.rank() == 0) return 0;
  while (!std::filesystem::exists(argv[2])) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const at::Tensor sum = at::full({}, world.rank());
  rest.all_reduce(sum).wait();
  return sum.item<int>() == 3 ? 0 : 1;
}
