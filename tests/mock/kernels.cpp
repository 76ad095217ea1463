// braid's own kernels on the mock: their source runs on the CPU, one lane after the other. The mock also does the work
// of compute-sanitizer. It refuses an access that is misaligned or outside the launch's tensors, and any use of an
// element that another thread of the launch writes.

#include "gpu/driver.h"
#include "tests/mock/device.h"

#include <fmt/format.h>

#include <algorithm>

namespace braid::mock {
namespace {

namespace cuda = ops::cuda;

/// The memory that a launch may use.
class Memory {
 public:
  /// A thread, or with the lane kAllLanes a whole team.
  using Thread = int64_t;
  static constexpr int kAllLanes = cuda::kMostLanes;

  /// Ranges that overlap, as views of one tensor do, are joined.
  void allow(const void* begin, size_t bytes, bool is_written) {
    Range added{static_cast<const std::byte*>(begin), static_cast<const std::byte*>(begin) + bytes, is_written};
    std::erase_if(ranges_, [&](const Range& other) {
      if (other.end <= added.begin || added.end <= other.begin) return false;
      added = {std::min(added.begin, other.begin), std::max(added.end, other.end),
               added.is_written || other.is_written};
      return true;
    });
    ranges_.insert(std::ranges::upper_bound(ranges_, added.begin, {}, &Range::begin), added);
  }

  void use(const void* address, size_t bytes, size_t alignment, bool writes, Thread thread) {
    const auto* const first = static_cast<const std::byte*>(address);
    const auto range = std::ranges::upper_bound(ranges_, first, {}, &Range::end);
    TORCH_CHECK(range != ranges_.end() && range->begin <= first && first + bytes <= range->end, "illegal address");
    TORCH_CHECK(reinterpret_cast<uintptr_t>(address) % alignment == 0, "misaligned address");
    TORCH_CHECK(range->is_written || !writes, "a write to a tensor that the launch only reads");
    if (!range->is_written) return;
    range->users.resize(range->end - range->begin, kNobody);
    // A byte remembers its one user, or that several have read it.
    for (Thread& user : std::span(range->users).subspan(first - range->begin, bytes)) {
      const Thread mark = (2 * thread) + 1;
      const bool is_own = user == kNobody || (user | 1) == mark;
      TORCH_CHECK(is_own || (!writes && user % 2 == 0), "a race between the threads of a launch");
      user = !is_own ? kSeveralReaders : writes || user == mark ? mark : mark - 1;
    }
  }

  /// Forgets who has used the range that begins at `begin`.
  void reuse(const void* begin) {
    std::ranges::find(ranges_, static_cast<const std::byte*>(begin), &Range::begin)->users.clear();
  }

 private:
  static constexpr Thread kNobody = -2;
  static constexpr Thread kSeveralReaders = -4;

  struct Range {
    const std::byte* begin;
    const std::byte* end;
    bool is_written;
    std::vector<Thread> users = {};  ///< For each byte, twice its thread, plus 1 if that has written it.
  };

  std::vector<Range> ranges_;  // In order.
};

/// The `Threads` of src/kernels/cuda/team.h, for one team.
class CpuThreads {
 public:
  CpuThreads(cuda::Grid grid, int64_t index, Memory& memory, float* scratch)
      : grid_(grid), index_(index), memory_(memory), scratch_(scratch) {}

  int64_t index() const { return index_; }
  int64_t teams() const { return grid_.teams; }
  int lanes() const { return grid_.lanes; }
  float* scratch() const { return static_cast<float*>(flipped(scratch_)); }

  template <typename Body>
  void each_lane(const Body& body) const {
    for (lane_ = 0; lane_ < lanes(); ++lane_) body(lane_);
    lane_ = Memory::kAllLanes;
  }

  template <typename Term, typename Combine>
  auto reduce(const Term& term, const Combine& combine) const {
    std::array<decltype(term(0)), cuda::kMostLanes> values;
    each_lane([&](int lane) { values[lane] = term(lane); });
    for (int distance = 1; distance < lanes(); distance *= 2) {
      for (int lane = 0; lane < lanes(); lane += 2 * distance)
        values[lane] = combine(values[lane], values[lane + distance]);
    }
    return values[0];
  }

  template <typename Value>
  Value read(const Value* address) const {
    Value value;
    std::memcpy(&value, use(address, /*writes=*/false), sizeof value);
    return value;
  }

  template <typename Value>
  void write(Value* address, const Value& value) const {
    TORCH_CHECK(lane_ != Memory::kAllLanes, "all lanes of a team write to one address");
    std::memcpy(use(address, /*writes=*/true), &value, sizeof value);
  }

 private:
  template <typename Value>
  void* use(const Value* address, bool writes) const {
    memory_.use(flipped(address), sizeof(Value), alignof(Value), writes, (index_ * (Memory::kAllLanes + 1)) + lane_);
    return flipped(address);
  }

  cuda::Grid grid_;
  int64_t index_;
  Memory& memory_;
  float* scratch_;
  mutable int lane_ = Memory::kAllLanes;
};

template <typename Arguments>
void run_on_cpu(const Arguments& arguments, Memory memory) {
  constexpr int kSharedFloats = 48 * 1024 / 4;
  const cuda::Grid grid = arguments.grid();
  TORCH_CHECK(grid.teams > 0 && std::has_single_bit(unsigned(grid.lanes)) && grid.lanes <= cuda::kMostLanes &&
                  grid.scratch < kSharedFloats,
              "invalid configuration argument");
  std::vector<float> scratch(grid.scratch + 1);
  memory.allow(scratch.data(), grid.scratch * sizeof(float), /*is_written=*/true);
  for (int64_t team = 0; team < grid.teams; ++team) {
    std::ranges::fill(scratch, NAN);
    memory.reuse(scratch.data());
    arguments(CpuThreads(grid, team, memory, scratch.data()));
  }
}

}  // namespace
}  // namespace braid::mock

namespace braid::gpu {

std::string why_no_kernels() { return mock::Machine::get().options().has_nvcc ? "" : "braid was built without nvcc"; }

void enqueue(ops::cuda::Kernel kernel, const std::vector<Operand>& operands) {
  const mock::PlainCpuScope plain;
  mock::Kernel launch{.name = std::visit([](const auto* one) { return std::string("braid::") + one->kName; }, kernel)};
  const at::Device device = operands.front().tensor.device();
  mock::Memory memory;
  at::Tensor result;
  for (const auto& [tensor, is_read, is_written] : operands) {
    TORCH_CHECK(tensor.device() == device && !tensor.is_cpu(), launch.name, " got a tensor on ", tensor.device());
    const at::Tensor alias = mock::use(launch, tensor, is_written);
    mock::Kernel::Access& access = launch.accesses.back();
    memory.allow(alias.const_data_ptr(), access.end - access.begin, is_written);
    if (is_read && is_written) access.moved *= 2;
    if (is_written) result = alias;
  }
  const mock::Options options = mock::Machine::get().options();
  const bool is_wrong =
      launch.name == options.wrong_kernel && (options.wrong_gpu < 0 || options.wrong_gpu == device.index());
  const bool crashes = launch.name == options.crashing_kernel;
  std::visit(
      [&](const auto* arguments) {
        launch.run = [copy = *arguments, memory, result, is_wrong, crashes] {
          const mock::PlainCpuScope plain;
          mock::run_on_cpu(copy, crashes ? mock::Memory() : memory);
          if (is_wrong) result.mul_(1.1);
        };
      },
      kernel);
  mock::Machine::get().launch(mock::stream_on(device), std::move(launch));
}

}  // namespace braid::gpu
