// A rank of a C program that uses all of the C interface. With the argument "desert", rank 1 leaves too early.

#include "tests/c_api/binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MostRanks = 4 };

static braid_group* world;
static int rank, size;

static void expect(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "rank %d fails in line %d; the last error is: %s\n", rank, line, braid_last_error());
  exit(3);
}

#define EXPECT(condition) expect(condition, __LINE__)
#define OK(call) EXPECT((call) == BRAID_OK)
#define REFUSED(call, words) EXPECT((call) == BRAID_USAGE_ERROR && strstr(braid_last_error(), words) != NULL)

static braid_tensor* over(int32_t* values, int64_t count) {
  braid_tensor* tensor;
  OK(braid_tensor_from_memory(values, BRAID_INT32, &count, 1, &tensor));
  return tensor;
}

static void test_collectives(void) {
  const int root = size - 1, total = size * (size + 1) / 2;
  int32_t one = rank + 1, all[MostRanks] = {0}, other[MostRanks] = {0};
  braid_tensor *own = over(&one, 1), *whole = over(all, size), *second = over(other, size);
  braid_future *first, *last;

  OK(braid_gather(world, rank == root ? whole : NULL, own, root, &first));
  OK(braid_all_gather(world, second, own, &last));
  OK(braid_wait(last));
  OK(braid_wait(first));
  for (int i = 0; i < size; ++i) EXPECT(other[i] == i + 1 && all[i] == (rank == root ? i + 1 : 0));
  OK(braid_reduce(world, own, root, BRAID_SUM, NULL));
  EXPECT(one == (rank == root ? total : rank + 1));
  OK(braid_broadcast(world, own, root, NULL));
  EXPECT(one == total);
  OK(braid_scatter(world, own, rank == root ? whole : NULL, root, NULL));
  EXPECT(one == rank + 1);
  OK(braid_all_reduce(world, own, BRAID_MAX, NULL));
  EXPECT(one == size);
  OK(braid_reduce_scatter(world, own, second, BRAID_SUM, NULL));
  EXPECT(one == size * (rank + 1));
  OK(braid_all_to_all(world, whole, second, NULL, NULL, NULL));
  for (int i = 0; i < size; ++i) EXPECT(all[i] == rank + 1);
  if (size > 1) {
    OK(braid_send(world, whole, (rank + 1) % size, &first));
    OK(braid_recv(world, second, (rank + size - 1) % size, NULL));
    OK(braid_wait(first));
    EXPECT(other[0] == (rank + size - 1) % size + 1);
  }
  OK(braid_barrier(world, NULL));

  // Rank r gives r rows, each of which is r + 1.
  braid_tensor* joined;
  int64_t rows[MostRanks], elements;
  void* data;
  OK(braid_all_gather_uneven(world, &joined, over(rank == 0 ? NULL : all, rank), rows));
  OK(braid_tensor_data(joined, &data, &elements));
  EXPECT(elements == total - size);
  for (int r = 0, next = 0; r < size; ++r) {
    EXPECT(rows[r] == r);
    for (int row = 0; row < r; ++row) EXPECT(((int32_t*)data)[next++] == r + 1);
  }
  OK(braid_tensor_free(joined));
}

static int broadcast_in_group(void* data, size_t bytes, int root, void* group) {
  const int64_t count = (int64_t)bytes;
  braid_tensor* tensor;
  OK(braid_tensor_from_memory(data, BRAID_UINT8, &count, 1, &tensor));
  OK(braid_broadcast(group, tensor, root, NULL));
  return (int)braid_tensor_free(tensor);
}

static int fail_to_broadcast(void* data, size_t bytes, int root, void* context) {
  (void)data, (void)bytes, (void)root, (void)context;
  return 7;
}

static void test_groups(void) {
  const braid_init_options options = {.timeout_seconds = 60, .backend = BRAID_BACKEND_GLOO};
  braid_group *half, *again;
  int place, members, gpu;
  OK(braid_group_split(world, rank % 2, "half", &half));
  OK(braid_group_rank(half, &place));
  OK(braid_group_size(half, &members));
  OK(braid_group_gpu(half, &gpu));
  EXPECT(place == rank / 2 && members == (size + 1 - rank % 2) / 2 && gpu == -1);
  OK(braid_init_from_broadcast(broadcast_in_group, half, place, members, &options, &again));
  OK(braid_group_free(half));
  int32_t count = 1;
  OK(braid_all_reduce(again, over(&count, 1), BRAID_SUM, NULL));
  EXPECT(count == members);

  EXPECT(braid_init_from_broadcast(fail_to_broadcast, NULL, 0, 2, NULL, &again) == BRAID_ERROR);
  EXPECT(again == NULL && strstr(braid_last_error(), "returned 7") != NULL);
}

struct Model {
  braid_tensor* parameters[3];
  braid_tensor* buffer;
};

static struct Model make_model(int seed) {
  const struct Model model = {
      {binding_random(seed, 6, 5, 1), binding_random(seed + 1, 6, 0, 1), binding_random(seed + 2, 2, 6, 1)},
      binding_random(seed + 3, 5, 0, 0)};
  return model;
}

/// Compares the gradients, and clears them.
static void expect_gradients(const struct Model* model, const struct Model* alone) {
  for (int i = 0; i < 3; ++i) {
    EXPECT(binding_difference(binding_gradient(model->parameters[i]), binding_gradient(alone->parameters[i])) < 1e-5);
    binding_zero_gradient(model->parameters[i]);
    binding_zero_gradient(alone->parameters[i]);
  }
}

static void test_ddp(void) {
  static const char* const names[] = {"layers.0.weight", "layers.0.bias", "head"};
  const struct Model model = make_model(10 * rank), alone = make_model(0);
  const braid_tensor* inputs = binding_random(99, 4 * size, 5, 0);
  const braid_named_tensor buffer = {"layers.0.norm.mean", model.buffer};
  braid_named_tensor listed[3];
  for (int i = 0; i < 3; ++i) listed[(i + rank) % 3] = (braid_named_tensor){names[i], model.parameters[i]};
  braid_ddp* ddp;
  OK(braid_ddp_create(world, listed, 3, &buffer, 1, NULL, &ddp));
  EXPECT(binding_difference(model.buffer, alone.buffer) == 0);

  binding_step(model.parameters, model.buffer, binding_rows(inputs, 4 * rank, 4), 1);
  binding_step(alone.parameters, alone.buffer, inputs, 1);
  expect_gradients(&model, &alone);
  const struct Model first = make_model(0);
  binding_step(first.parameters, first.buffer, binding_rows(inputs, 0, 4), 1);
  EXPECT(binding_difference(model.buffer, first.buffer) == 0);

  // Only rank 0 takes its samples in two passes, so a reduction in the first would not be matched.
  if (rank == 0) {
    OK(braid_ddp_no_sync(ddp, 1));
    OK(braid_ddp_no_sync(ddp, 1));
    binding_step(model.parameters, model.buffer, binding_rows(inputs, 0, 2), 0.5);
    OK(braid_ddp_no_sync(ddp, 0));
  }
  binding_step(model.parameters, model.buffer, binding_rows(inputs, rank == 0 ? 2 : 4 * rank, rank == 0 ? 2 : 4),
               rank == 0 ? 0.5 : 1);
  binding_step(alone.parameters, alone.buffer, inputs, 1);
  expect_gradients(&model, &alone);

  OK(braid_ddp_set_weight(ddp, rank + 1));
  binding_step(model.parameters, model.buffer, binding_rows(inputs, rank * (rank + 1) / 2, rank + 1), 1);
  binding_step(alone.parameters, alone.buffer, binding_rows(inputs, 0, size * (size + 1) / 2), 1);
  expect_gradients(&model, &alone);
  REFUSED(braid_ddp_set_weight(ddp, -1), "0 or more");

  OK(braid_ddp_free(ddp));
  binding_step(model.parameters, model.buffer, binding_rows(inputs, rank, 1), 1);
  binding_step(alone.parameters, alone.buffer, binding_rows(inputs, rank, 1), 1);
  expect_gradients(&model, &alone);

  const braid_ddp_options summing = {.bucket_bytes = 16, .sum_gradients = 1, .keep_own_buffers = 1};
  OK(braid_ddp_create(world, listed, 3, &buffer, 1, &summing, &ddp));
  binding_step(model.parameters, model.buffer, binding_rows(inputs, 4 * rank, 4), 1.0 / size);
  binding_step(alone.parameters, alone.buffer, inputs, 1);
  expect_gradients(&model, &alone);
  braid_tensor* buffers;
  OK(braid_all_gather_uneven(world, &buffers, model.buffer, NULL));
  EXPECT((binding_difference(binding_rows(buffers, 0, 5), model.buffer) == 0) == (rank == 0));
}

static void test_bad_arguments(void) {
  int32_t values[2] = {0};
  const int64_t two = 2, negative = -1, huge[] = {INT64_MAX, 4};
  braid_tensor *tensor = over(values, 2), *made = tensor;
  braid_future* future;
  braid_group* group;
  const braid_init_options options = {.backend = 9};
  REFUSED(braid_init(NULL, NULL), "braid_init: world is NULL");
  REFUSED(braid_init(&options, &group), "options->backend is 9");
  REFUSED(braid_init_from_broadcast(NULL, NULL, 0, 1, NULL, &group), "broadcast is NULL");
  REFUSED(braid_group_rank(NULL, values), "group is NULL");
  REFUSED(braid_group_size(world, NULL), "size is NULL");
  REFUSED(braid_group_split(world, 0, NULL, &group), "name is NULL");
  REFUSED(braid_tensor_from_memory(values, 7, &two, 1, &made), "dtype is 7");
  EXPECT(made == NULL);
  REFUSED(braid_tensor_from_memory(NULL, BRAID_INT32, &two, 1, &made), "data is NULL");
  REFUSED(braid_tensor_from_memory((char*)values + 1, BRAID_INT32, NULL, 0, &made), "not aligned");
  REFUSED(braid_tensor_from_memory(values, BRAID_INT32, &negative, 1, &made), "shape is [-1]");
  REFUSED(braid_tensor_from_memory(values, BRAID_INT32, huge, 2, &made), "fit in memory");
  REFUSED(braid_all_reduce(world, NULL, BRAID_SUM, NULL), "tensor is NULL");
  REFUSED(braid_all_reduce(world, tensor, -1, &future), "op is -1");
  REFUSED(braid_all_reduce(world, tensor, BRAID_MEAN, NULL), "braid_all_reduce: cannot take the mean");
  REFUSED(braid_all_reduce((braid_group*)tensor, tensor, BRAID_SUM, NULL), "group is a braid_tensor");
  REFUSED(braid_all_reduce(world, (braid_tensor*)world, BRAID_SUM, NULL), "tensor is a braid_group");
  REFUSED(braid_gather(world, NULL, tensor, rank, NULL), "output is NULL");
  REFUSED(braid_broadcast(world, tensor, size, NULL), "there is no rank");
  OK(braid_barrier(world, &future));
  OK(braid_wait(future));
  REFUSED(braid_wait(future), "has been freed");
  OK(braid_tensor_free(NULL));

  braid_tensor* weight = binding_random(0, 2, 2, 1);
  braid_named_tensor listed[] = {{"weight", weight}, {"weight", binding_random(0, 2, 0, 1)}};
  const braid_named_tensor plain = {"plain", tensor}, view = {"view", binding_rows(weight, 0, 1)};
  braid_ddp* ddp;
  REFUSED(braid_tensor_free(weight), "no braid_tensor that braid has made");
  REFUSED(braid_all_reduce(world, binding_gradient(weight), BRAID_SUM, NULL), "undefined tensor");
  REFUSED(braid_ddp_create(world, NULL, 1, NULL, 0, NULL, &ddp), "parameters is NULL");
  REFUSED(braid_ddp_create(world, listed, rank == size - 1 ? 2 : 1, NULL, 0, NULL, &ddp), "two tensors are named");
  REFUSED(braid_ddp_create(world, &plain, 1, NULL, 0, NULL, &ddp), "use braid_all_reduce");
  REFUSED(braid_ddp_create(world, &view, 1, NULL, 0, NULL, &ddp), "'view' is the result of an operation");
  REFUSED(braid_ddp_no_sync(ddp, 1), "ddp is NULL");
  listed[1].name = rank == 0 ? "bias" : "offset";
  if (size > 1) REFUSED(braid_ddp_create(world, listed, 2, NULL, 0, NULL, &ddp), "rank 1 has parameter 'offset'");
}

int main(int count, char** arguments) {
  EXPECT(strlen(braid_last_error()) == 0);
  OK(braid_init(NULL, &world));
  OK(braid_group_rank(world, &rank));
  OK(braid_group_size(world, &size));
  EXPECT(size <= MostRanks);
  if (count > 1 && strcmp(arguments[1], "desert") == 0) {
    if (rank != 1) EXPECT(braid_barrier(world, NULL) == BRAID_ERROR);
    puts(braid_last_error());
    return 0;
  }
  test_bad_arguments();
  test_collectives();
  test_groups();
  test_ddp();
  printf("rank %d has passed with braid %s\n", rank, braid_version());
  return 0;  // With handles that are not freed, as a garbage collector may leave them.
}
