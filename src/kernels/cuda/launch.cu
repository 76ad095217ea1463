// The one source that nvcc compiles: a team's threads on a GPU, and the launch.
//
// A team of more than a warp is a whole block. Smaller teams share a block, and each shuffles under a mask of its own
// lanes, so teams may take different numbers of items.

#include "kernels/cuda/kernels.h"

#include <cuda_runtime.h>

namespace braid::ops::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kBlockOfSmallTeams = 128;

/// Combines the values of each aligned `lanes` threads of a warp, and gives each of them the result.
template <typename Value, typename Combine>
BRAID_DEVICE Value butterfly(Value value, int lanes, unsigned mask, const Combine& combine) {
  constexpr int kWords = sizeof(Value) / sizeof(float);
  for (int distance = 1; distance < lanes; distance *= 2) {
    auto words = same_bits<Pack<kWords>>(value);
    BRAID_UNROLL
    for (float& word : words.at) word = __shfl_xor_sync(mask, word, distance);
    value = combine(value, same_bits<Value>(words));
  }
  return value;
}

class GpuThreads {
 public:
  BRAID_DEVICE explicit GpuThreads(Grid grid) : grid_(grid) {}

  // The block's x runs over a team's lanes, and its y over its teams.
  BRAID_DEVICE int64_t index() const { return (int64_t{blockIdx.x} * blockDim.y) + threadIdx.y; }
  BRAID_DEVICE int64_t teams() const { return grid_.teams; }
  BRAID_DEVICE int lanes() const { return grid_.lanes; }

  template <typename Body>
  BRAID_DEVICE void each_lane(const Body& body) const {
    body(static_cast<int>(threadIdx.x));
  }

  template <typename Term, typename Combine>
  BRAID_DEVICE auto reduce(const Term& term, const Combine& combine) const {
    constexpr unsigned kWholeWarp = ~0U;
    auto value = term(static_cast<int>(threadIdx.x));
    if (lanes() <= kWarp) {
      const unsigned mask = kWholeWarp >> (kWarp - lanes()) << (threadIdx.y * lanes() % kWarp);
      return butterfly(value, lanes(), mask, combine);
    }
    __shared__ decltype(value) of_warp[kMostLanes / kWarp];
    value = butterfly(value, kWarp, kWholeWarp, combine);
    __syncthreads();  // Every warp has read the results of the last reduction.
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int warps = lanes() / kWarp;
    return butterfly(of_warp[threadIdx.x & (warps - 1)], warps, kWholeWarp, combine);
  }

  BRAID_DEVICE float* scratch() const {
    extern __shared__ float4 of_block[];
    return reinterpret_cast<float*>(of_block) + (threadIdx.y * grid_.scratch);
  }

  // A pack moves in instructions of 16 bytes. The compiler would split a store of bfloat16 into four, unless it is
  // written out.

  template <typename Value>
  BRAID_DEVICE Value read(const Value* address) const {
    if constexpr (alignof(Value) == kPackBytes) {
      Stored<uint4, sizeof(Value) / kPackBytes> words;
      BRAID_UNROLL
      for (size_t i = 0; i < sizeof(Value) / kPackBytes; ++i) words.at[i] = reinterpret_cast<const uint4*>(address)[i];
      return same_bits<Value>(words);
    } else {
      return *address;
    }
  }

  template <typename Value>
  BRAID_DEVICE void write(Value* address, const Value& value) const {
    if constexpr (alignof(Value) == kPackBytes) {
      const auto words = same_bits<Stored<uint4, sizeof(Value) / kPackBytes>>(value);
      BRAID_UNROLL
      for (size_t i = 0; i < sizeof(Value) / kPackBytes; ++i) {
        const uint4 four = words.at[i];
        asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<uint4*>(address) + i), "r"(four.x),
                     "r"(four.y), "r"(four.z), "r"(four.w)
                     : "memory");
      }
    } else {
      *address = value;
    }
  }

 private:
  Grid grid_;
};

// Two blocks for a multiprocessor allow 64 registers. Left to itself, the compiler would spill to fit a third.
template <typename Arguments>
__global__ void __launch_bounds__(kMostLanes, 2) run(const __grid_constant__ Arguments arguments, Grid grid) {
  const GpuThreads threads(grid);
  if (threads.index() < grid.teams) arguments(threads);
}

template <typename Arguments>
cudaError_t launch_on(cudaStream_t stream, const Arguments& arguments) {
  Grid grid = arguments.grid();
  const int teams_in_block = grid.lanes > kWarp ? 1 : kBlockOfSmallTeams / grid.lanes;
  const int64_t blocks = (grid.teams + teams_in_block - 1) / teams_in_block;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* parameters[] = {const_cast<Arguments*>(&arguments), &grid};
  return cudaLaunchKernel(run<Arguments>, dim3(static_cast<unsigned>(blocks)), dim3(grid.lanes, teams_in_block),
                          parameters, teams_in_block * grid.scratch * sizeof(float), stream);
}

}  // namespace

const char* launch(Kernel kernel, void* stream) {
  const cudaError_t status = std::visit(
      [&](const auto* arguments) { return launch_on(static_cast<cudaStream_t>(stream), *arguments); }, kernel);
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // Otherwise LibTorch would report this error again, for its next kernel.
  return cudaGetErrorString(status);
}

}  // namespace braid::ops::cuda
