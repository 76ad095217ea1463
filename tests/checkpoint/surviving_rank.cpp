// surviving_rank FOLDER, on two ranks: a program of a user's, without a handler for any signal. Rank 0 dies in step 4,
// while rank 1 is busy.

#include <braid/braid.h>

#include <csignal>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    const braid::Group world = braid::init();
    int64_t step = 0;
    const at::Tensor sum = at::zeros({1});
    braid::Checkpoints checkpoints(argv[1], world);
    braid::FailureSaver saver(checkpoints, world, step,
                              [&] { return braid::State().add("sum", sum).add("step", step); });
    saver.run([&] {
      while (true) {
        if (step == 3 && world.rank() == 0) raise(SIGKILL);
        if (step == 3 && world.rank() == 1) std::this_thread::sleep_for(std::chrono::hours(1));
        const at::Tensor term = at::ones({1});
        world.all_reduce(term).wait();
        saver.update(step + 1, [&] {
          sum.add_(term);
          ++step;
        });
        world.barrier().wait();
      }
    });
  } catch (const std::exception& error) {
    return braid::report_failure(error);
  }
}
