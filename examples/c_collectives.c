// A plain C program that fits a line to points which are spread over the ranks. Run it with:
//
//   braid launch -n 2 -- example_c_collectives

#include <braid/c_api.h>

#include <stdio.h>
#include <stdlib.h>

static void check(braid_status status) {
  if (status == BRAID_OK) return;
  fprintf(stderr, "%s\n", braid_last_error());
  exit((int)status);
}

int main(void) {
  enum { Points = 100, Steps = 300 };
  braid_group* world;
  int rank, size;
  check(braid_init(NULL, &world));
  check(braid_group_rank(world, &rank));
  check(braid_group_size(world, &size));

  double slope = 0, offset = 0, gradient[2];
  const int64_t shape[] = {2};
  braid_tensor* tensor;  // A handle to `gradient`, which stays the program's own array.
  check(braid_tensor_from_memory(gradient, BRAID_FLOAT64, shape, 1, &tensor));

  for (int step = 0; step < Steps; ++step) {
    gradient[0] = gradient[1] = 0;
    for (int point = rank; point < Points; point += size) {
      const double x = (double)point / Points;
      const double error = (slope * x + offset) - (3 * x + 2);
      gradient[0] += error * x / Points;
      gradient[1] += error / Points;
    }
    check(braid_all_reduce(world, tensor, BRAID_SUM, NULL));
    slope -= gradient[0];
    offset -= gradient[1];
  }
  if (rank == 0) printf("%d ranks found y = %.3f x + %.3f\n", size, slope, offset);

  check(braid_tensor_free(tensor));
  check(braid_group_free(world));
  return 0;
}
