#pragma once

/// \file
/// Functions that replace DDP's all-reduce, like PyTorch's communication hooks.

#include <braid/comm/group.h>
#include <braid/nn/parameter.h>

#include <cstdint>
#include <functional>

namespace braid {

/// Gradients of one dtype that are reduced together.
struct GradientBucket {
  at::Tensor flat;        ///< This rank's gradients, end to end, with zeros for a parameter that has none.
  Tensors gradients;      ///< Views into `flat`, one for each of `parameters`.
  Parameters parameters;  ///< The gradients' parameters, from the end of the model towards its start.
  Group group;            ///< The replicas, in a group that only gradient hooks and their wrapper use.
  int64_t step = 0;       ///< The number of synchronising backward passes before this one.
};

/// Starts averaging a bucket, and returns a future after which `flat` holds the mean. Every rank's hook gets the same
/// buckets in the same order, and their futures are waited for in that order.
using GradientHook = std::function<Future(const GradientBucket& bucket)>;

/// One all-reduce of the bucket as it is.
Future all_reduce_hook(const GradientBucket& bucket);

/// One all-reduce of a float16 copy of the bucket, which halves the traffic of float32 gradients.
Future fp16_hook(const GradientBucket& bucket);
/// One all-reduce of a bfloat16 copy of the bucket, which has float32's range but fewer digits than float16.
Future bf16_hook(const GradientBucket& bucket);

/// The settings of `power_sgd_hook`.
struct PowerSgdOptions {
  int64_t rank = 1;            ///< The rank of the approximation of each gradient matrix.
  int64_t start_step = 10;     ///< Steps before this one are reduced exactly.
  double min_compression = 2;  ///< A gradient that its factors would shrink by less is reduced exactly, as vectors are.
  uint64_t seed = 0;           ///< Seeds the first guess. Every rank must give the same seed.
};

/// PowerSGD (Vogels, Karimireddy and Jaggi, 2019): two all-reduces of low-rank factors for each bucket. What the
/// approximation leaves out is added to the next step's gradient. Each call makes a hook with state of its own.
GradientHook power_sgd_hook(const PowerSgdOptions& options = {});

}  // namespace braid
