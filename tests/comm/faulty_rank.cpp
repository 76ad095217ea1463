// faulty_rank BACKEND FAULT, on three ranks. In step 7, rank 1 goes wrong in the way that FAULT says.

#include <braid/comm/init.h>
#include <braid/error.h>
#include <braid/launch/launch.h>

#include <ATen/ATen.h>

#include <thread>

namespace {

/// Returns whether the rank continues.
bool go_wrong(std::string_view fault, const braid::Group& world, const braid::Group& other) {
  if (fault == "stall") std::this_thread::sleep_for(std::chrono::hours(1));
  if (fault == "kind") world.broadcast(at::ones({4}), 0).wait();
  if (fault == "size") world.all_reduce(at::ones({5})).wait();
  if (fault == "order") other.barrier().wait();
  if (fault == "throw") throw braid::Error("the disk is on fire");
  return fault != "leave";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    const braid::Group world =
        braid::init({.backend = std::string_view(argv[1]) == "gloo" ? braid::Backend::Gloo : braid::Backend::Shm,
                     .timeout = std::chrono::seconds(4)});
    const braid::Group other = world.split(0, "other");
    for (int step = 1; step <= 10; ++step) {
      braid::note_step(step);
      if (step == 7 && world.rank() == 1 && !go_wrong(argv[2], world, other)) break;
      world.all_reduce(at::ones({4})).wait();
    }
  } catch (const std::exception& error) {
    return braid::report_failure(error);
  }
}
