#pragma once

// All of the library. Its parts can be included one by one, which compiles faster.

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/counter.h>
#include <braid/comm/init.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/distributed_sampler.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/data_parallel/gradient_hooks.h>
#include <braid/launch/launch.h>
#include <braid/nn/backward.h>
#include <braid/nn/device.h>
#include <braid/nn/dropout.h>
#include <braid/nn/hooked.h>
#include <braid/nn/recompute.h>
#include <braid/nn/verify.h>
#include <braid/ops/adamw.h>
#include <braid/ops/allocator.h>
#include <braid/ops/ops.h>
#include <braid/optim/adamw.h>
#include <braid/optim/clip.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>
#include <braid/schedule/check.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/draw.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>
#include <braid/tensor_parallel/loss.h>
#include <braid/tensor_parallel/parallelize.h>
#include <braid/version.h>
