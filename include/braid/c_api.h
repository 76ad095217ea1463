#pragma once

/// \file
/// The C interface: joining a job, collectives, and data parallelism over named tensors. The header is C99.
///
/// Each function returns a `braid_status`, and no exception leaves one. After a failure, `braid_last_error` has the
/// message, and a handle that the function was to make is NULL. A pointer may be NULL only where a comment says so.
/// The collectives have the contracts of `braid::Group`'s functions of the same names.

#include <stddef.h>
#include <stdint.h>

// NOLINTBEGIN(modernize-*, readability-identifier-naming)
#ifdef __cplusplus
extern "C" {
#endif

/// The result of a call. The values are also the exit statuses of the `braid` program.
typedef enum braid_status {
  BRAID_OK = 0,          ///< The call succeeded.
  BRAID_ERROR = 1,       ///< The job has failed: a rank died, timed out or called something else.
  BRAID_USAGE_ERROR = 2  ///< An argument or a setting is wrong.
} braid_status;

/// Returns the message of this thread's last failed call, or "". The text is valid until the thread's next failure.
const char* braid_last_error(void);

/// Returns the library's version, such as "0.2.0".
const char* braid_version(void);

/// A `torch::Tensor`. A binding casts its own `torch::Tensor*` to this type, and keeps owning the tensor.
typedef struct braid_tensor braid_tensor;

/// The types of a tensor's elements.
enum braid_dtype {
  BRAID_FLOAT32 = 0,   ///< `float`
  BRAID_FLOAT64 = 1,   ///< `double`
  BRAID_FLOAT16 = 2,   ///< IEEE half precision
  BRAID_BFLOAT16 = 3,  ///< bfloat16
  BRAID_INT32 = 4,     ///< `int32_t`
  BRAID_INT64 = 5,     ///< `int64_t`
  BRAID_UINT8 = 6      ///< `uint8_t`, also for moving any other data as bytes
};

/// Makes a CPU tensor of `dims` dimensions over the row-major array at `data`, without a copy. `dtype` is a
/// `braid_dtype`. The array must outlive the tensor and its operations. `data` may be NULL if there are no elements.
braid_status braid_tensor_from_memory(void* data, int dtype, const int64_t* shape, int dims, braid_tensor** tensor);

/// Gives the address and the number of the elements of a contiguous CPU tensor. `elements` may be NULL.
braid_status braid_tensor_data(const braid_tensor* tensor, void** data, int64_t* elements);

/// Frees a tensor that braid has made, but never the caller's array. `tensor` may be NULL.
braid_status braid_tensor_free(braid_tensor* tensor);

/// Ranks that communicate: a `braid::Group`.
typedef struct braid_group braid_group;

/// The backends that can carry a group's traffic.
enum braid_backend {
  BRAID_BACKEND_AUTO = 0,  ///< NCCL between GPUs, shared memory within a host, and Gloo between hosts
  BRAID_BACKEND_SHM = 1,   ///< Shared memory
  BRAID_BACKEND_GLOO = 2,  ///< Gloo
  BRAID_BACKEND_NCCL = 3   ///< NCCL
};

/// The settings of `braid_init`, as in `braid::InitOptions`. A field that is 0 or NULL has its default.
typedef struct braid_init_options {
  double timeout_seconds;         ///< How long a rank waits for another. Default: 300.
  int backend;                    ///< A `braid_backend`.
  int threads;                    ///< The number of intra-op threads. Default: this rank's share of the cores.
  int use_cuda;                   ///< Whether each rank takes a GPU.
  const char* network_interface;  ///< The network interface for traffic between hosts.
} braid_init_options;

/// Joins the job that a launcher has started this process in, as `braid::init` does. `options` may be NULL.
braid_status braid_init(const braid_init_options* options, braid_group** world);

/// A blocking broadcast, like `MPI_Bcast`: copies the `bytes` bytes at `data` on rank `root` to `data` on every other
/// rank. The function returns 0 if it succeeds.
typedef int (*braid_broadcast_function)(void* data, size_t bytes, int root, void* context);

/// Joins the `size` ranks that `broadcast` connects, as `braid::init_from_broadcast` does. braid passes `context` to
/// `broadcast`. `context` and `options` may be NULL.
braid_status braid_init_from_broadcast(braid_broadcast_function broadcast, void* context, int rank, int size,
                                       const braid_init_options* options, braid_group** world);

/// Gives this process's rank in `group`.
braid_status braid_group_rank(const braid_group* group, int* rank);

/// Gives the number of ranks in `group`.
braid_status braid_group_size(const braid_group* group, int* size);

/// Gives the index of this rank's GPU, or -1 if the rank computes on the CPU.
braid_status braid_group_gpu(const braid_group* group, int* index);

/// Makes the group of the ranks that pass the same `color`. Error messages call the group `name`. Collective.
braid_status braid_group_split(const braid_group* group, int color, const char* name, braid_group** part);

/// Frees the handle. Pending operations and a `braid_ddp` of the group go on working. `group` may be NULL.
braid_status braid_group_free(braid_group* group);

/// A pending operation. The last parameter of an operation is `future`. If `future` is NULL, the call blocks until the
/// operation is complete. Otherwise the call returns at once, and `*future` must be passed to `braid_wait`.
typedef struct braid_future braid_future;

/// Blocks until the operation is complete, returns the operation's status, and frees `future`.
braid_status braid_wait(braid_future* future);

/// How a reduction combines the ranks' values. Each parameter named `op` takes one of these.
enum braid_reduce_op {
  BRAID_SUM = 0,   ///< The sum
  BRAID_MEAN = 1,  ///< The mean, of floating-point tensors only
  BRAID_MAX = 2,   ///< The maximum
  BRAID_MIN = 3    ///< The minimum
};

/// Replaces `tensor` by its reduction over the ranks.
braid_status braid_all_reduce(const braid_group* group, braid_tensor* tensor, int op, braid_future** future);

/// Replaces the `tensor` of rank `root` by its reduction over the ranks.
braid_status braid_reduce(const braid_group* group, braid_tensor* tensor, int root, int op, braid_future** future);

/// Fills `output` with this rank's slice of the reduction of `input`.
braid_status braid_reduce_scatter(const braid_group* group, braid_tensor* output, const braid_tensor* input, int op,
                                  braid_future** future);

/// Copies the `tensor` of rank `root` to every other rank.
braid_status braid_broadcast(const braid_group* group, braid_tensor* tensor, int root, braid_future** future);

/// Fills `output` with every rank's `input`, in rank order.
braid_status braid_all_gather(const braid_group* group, braid_tensor* output, const braid_tensor* input,
                              braid_future** future);

/// Makes `*output`, which joins every rank's `input` along dimension 0. The inputs may differ in their number of rows.
/// Unless `rows` is NULL, `rows[r]` gets that number for each rank r. The call blocks. Free `*output` with
/// `braid_tensor_free`.
braid_status braid_all_gather_uneven(const braid_group* group, braid_tensor** output, const braid_tensor* input,
                                     int64_t* rows);

/// Fills the `output` of rank `root` with every rank's `input`. On the other ranks, `output` may be NULL.
braid_status braid_gather(const braid_group* group, braid_tensor* output, const braid_tensor* input, int root,
                          braid_future** future);

/// Fills `output` with this rank's slice of the `input` of rank `root`. On the other ranks, `input` may be NULL.
braid_status braid_scatter(const braid_group* group, braid_tensor* output, const braid_tensor* input, int root,
                           braid_future** future);

/// Sends `input_splits[r]` rows of `input` to rank r, and fills `output_splits[r]` rows of `output` from rank r.
/// Splits that are NULL mean equal parts.
braid_status braid_all_to_all(const braid_group* group, braid_tensor* output, const braid_tensor* input,
                              const int64_t* output_splits, const int64_t* input_splits, braid_future** future);

/// Is complete once every rank has called it.
braid_status braid_barrier(const braid_group* group, braid_future** future);

/// Sends `tensor` to rank `peer`.
braid_status braid_send(const braid_group* group, const braid_tensor* tensor, int peer, braid_future** future);

/// Fills `tensor` with what rank `peer` sends.
braid_status braid_recv(const braid_group* group, braid_tensor* tensor, int peer, braid_future** future);

/// Data parallelism over a model's tensors: a `braid::DataParallel`.
typedef struct braid_ddp braid_ddp;

/// A parameter or a buffer of a model.
typedef struct braid_named_tensor {
  const char* name;      ///< The tensor's name on every rank, such as "layer1.conv.weight".
  braid_tensor* tensor;  ///< The model's own tensor, and no copy of it.
} braid_named_tensor;

/// The settings of `braid_ddp_create`. A field that is 0 has its default.
typedef struct braid_ddp_options {
  int64_t bucket_bytes;  ///< The most bytes that a bucket of several gradients holds. Default: 25 MiB.
  int sum_gradients;     ///< Whether a backward pass leaves the sum of the ranks' gradients, and not their mean.
  int keep_own_buffers;  ///< Whether each rank keeps its own buffers after a backward pass, and does not take rank 0's.
} braid_ddp_options;

/// Gives every rank the values of rank 0's parameters and buffers. Until `braid_ddp_free`, each backward pass then
/// leaves every parameter with the mean of the ranks' gradients, and every buffer with rank 0's values. The ranks must
/// list the same names, in any order. The call keeps no pointer that it is given. `options` may be NULL, and so may
/// `buffers` if there are none. Collective.
braid_status braid_ddp_create(const braid_group* group, const braid_named_tensor* parameters, size_t parameter_count,
                              const braid_named_tensor* buffers, size_t buffer_count, const braid_ddp_options* options,
                              braid_ddp** ddp);

/// While `enabled` is not 0, backward passes only accumulate on this rank. The first one after that reduces the total.
braid_status braid_ddp_no_sync(braid_ddp* ddp, int enabled);

/// Sets this rank's weight in the next mean of the gradients, such as its number of samples. Every rank must call it.
braid_status braid_ddp_set_weight(braid_ddp* ddp, double weight);

/// Ends the data parallelism, and leaves the model a plain one. `ddp` may be NULL.
braid_status braid_ddp_free(braid_ddp* ddp);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
