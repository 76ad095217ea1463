#include "comm/nccl/backend.h"

#include "torch_internals/nccl.h"
#include "torch_internals/nvrtc.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <cstdlib>

namespace braid {
namespace {

// At the start, since a program may use its GPU before it calls braid.
[[gnu::constructor]] void prepare_nvrtc() { detail::load_nvrtc_builtins(); }

}  // namespace

bool built_with_cuda() { return true; }

int gpu_count() {
  // Before CUDA starts. Streams that share one of its 8 queues could hold a receive back behind a send that waits for
  // it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  return c10::cuda::device_count();
}

GpuProperties gpu_properties(at::Device device) {
  constexpr int kFirstWithBfloat16 = 8;
  const c10::cuda::CUDAGuard on_device(device);
  const cudaDeviceProp& properties = *at::cuda::getDeviceProperties(device.index());
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return {properties.name, properties.major >= kFirstWithBfloat16, static_cast<double>(free)};
}

int gpu_generation(at::Device device) { return at::cuda::getDeviceProperties(device.index())->major; }

std::string gpu_uuid(at::Device device) {
  const auto& bytes = at::cuda::getDeviceProperties(device.index())->uuid.bytes;
  return fmt::format("{:02x}", fmt::join(std::vector<uint8_t>(std::begin(bytes), std::end(bytes)), ""));
}

detail::BackendPointer detail::make_nccl_backend(const Roster& roster, const std::string& key) {
  const Session& session = *roster.session;
  const auto options = nccl_options();
  options->timeout = kNeverTimeOut;
  options->group_name = key;
  options->global_ranks_in_group.assign(roster.world_ranks.begin(), roster.world_ranks.end());
  auto backend = c10::make_intrusive<NcclBackend>(c10::make_intrusive<c10d::PrefixStore>(key, session.store),
                                                  roster.rank, roster.size(), options);
  backend->setBoundDeviceId(session.device);
  return backend;
}

}  // namespace braid
