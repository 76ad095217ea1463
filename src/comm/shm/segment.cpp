#include "comm/shm/segment.h"

#include <braid/error.h>

#include "support/random_name.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <filesystem>

namespace braid::detail::shm {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kSmallestRing = size_t{16} << 10;
constexpr size_t kLargestRing = size_t{4} << 20;

// Every ring of collectives gets used, so those share a budget for the group. A pipeline uses only the rings to its
// neighbours, and untouched pages cost nothing, so those of transfers have a budget for each rank.
constexpr size_t kCollectiveBudget = size_t{16} << 20;
constexpr size_t kTransferBudget = size_t{16} << 20;

// Waking a sleeper costs up to 100 us, so waits of a few times that are cheaper spent polling.
constexpr std::chrono::microseconds kSpinTime{400};
constexpr std::chrono::microseconds kSpinTimeBeforeYield{20};

struct flock byte_lock(int rank, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

// An address is "name path". The random name tells the segment from whatever that path means on another host.
Descriptor open_segment(const std::string& address) {
  const size_t space = address.find(' ');
  const std::string path = address.substr(space + 1);
  std::error_code unreadable;
  const std::string target = std::filesystem::read_symlink(path, unreadable);
  if (unreadable || target.find(address.substr(0, space)) == std::string::npos) return Descriptor();
  return Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

bool Segment::can_open(const std::string& address) { return static_cast<bool>(open_segment(address)); }

void Doorbell::ring() {
  count_.fetch_add(1);
  if (sleepers_.load() != 0) syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Doorbell::spin(uint32_t seen) const {
  const auto start = std::chrono::steady_clock::now();
  while (count() == seen) {
    const auto spent = std::chrono::steady_clock::now() - start;
    if (spent > kSpinTime) return false;
    if (spent > kSpinTimeBeforeYield) sched_yield();
  }
  return true;
}

void Doorbell::sleep(uint32_t seen, std::chrono::nanoseconds patience) {
  const timespec timeout{.tv_sec = patience.count() / std::nano::den, .tv_nsec = patience.count() % std::nano::den};
  sleepers_.fetch_add(1);
  syscall(SYS_futex, &count_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  sleepers_.fetch_sub(1);
}

Segment::Segment(const std::string& address, int rank, int ranks) : rank_(rank), ranks_(ranks), address_(address) {
  const size_t bytes = data_offset(Traffic::Transfer, ranks_ * (ranks_ - 1));
  if (address.empty()) {
    const std::string name = "braid-" + random_name();
    file_ = Descriptor(memfd_create(name.c_str(), MFD_CLOEXEC));
    if (!file_ || ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0) {
      throw Error("creating a segment failed: {}", system_reason());
    }
    address_ = fmt::format("{} /proc/{}/fd/{}", name, getpid(), file_.get());
  } else {
    file_ = open_segment(address);
    if (!file_) throw Error("it cannot open the segment of its host's first rank");
  }

  auto lock = byte_lock(rank, F_WRLCK);
  if (fcntl(file_.get(), F_OFD_SETLK, &lock) != 0) throw Error("locking the segment failed: {}", system_reason());
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (memory == MAP_FAILED) throw Error("mapping the segment failed: {}", system_reason());
  memory_ = {static_cast<std::byte*>(memory), bytes};
}

Segment::~Segment() {
  leave();
  munmap(memory_.data(), memory_.size());
}

// The layout: the doorbells, the counters of all rings, the data of the collectives' rings, and that of the transfers'.
// Zeros are the initial state of each.
Doorbell& Segment::doorbell(int rank) const { return reinterpret_cast<Doorbell*>(memory_.data())[rank]; }

Ring Segment::ring(Traffic traffic, int from, int to) const {
  const size_t pair = (from * (ranks_ - 1)) + (to > from ? to - 1 : to);
  auto* counters = reinterpret_cast<Ring::Counters*>(memory_.data() + (ranks_ * sizeof(Doorbell)));
  return {counters[(2 * pair) + static_cast<size_t>(traffic)],
          memory_.subspan(data_offset(traffic, pair), capacity(traffic))};
}

size_t Segment::capacity(Traffic traffic) const {
  const size_t budget = traffic == Traffic::Collective ? kCollectiveBudget / ranks_ : kTransferBudget;
  return std::clamp(std::bit_floor(budget / (ranks_ - 1)), kSmallestRing, kLargestRing);
}

size_t Segment::data_offset(Traffic traffic, size_t pair) const {
  const size_t pairs = ranks_ * (ranks_ - 1);
  const size_t control = round_up((ranks_ * sizeof(Doorbell)) + (2 * pairs * sizeof(Ring::Counters)), kPage);
  const size_t before = traffic == Traffic::Transfer ? pairs * capacity(Traffic::Collective) : 0;
  return control + before + (pair * capacity(traffic));
}

bool Segment::present(int rank) const {
  auto lock = byte_lock(rank, F_WRLCK);
  return fcntl(file_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Segment::leave() const {
  auto lock = byte_lock(rank_, F_UNLCK);
  fcntl(file_.get(), F_OFD_SETLK, &lock);
}

}  // namespace braid::detail::shm
