#include <braid/comm/counter.h>

#include <vector>

namespace braid {
namespace {

thread_local std::vector<CommCounter*> live_counters;

CommCounter::Tally find_tally(const CommCounter::Tallies& tallies, std::string_view group, Operation operation) {
  const auto found = tallies.find({std::string(group), operation});
  return found == tallies.end() ? CommCounter::Tally{} : found->second;
}

}  // namespace

CommCounter::CommCounter() { live_counters.push_back(this); }

CommCounter::~CommCounter() { std::erase(live_counters, this); }

int64_t CommCounter::count(std::string_view group, Operation operation) const {
  return find_tally(tallies_, group, operation).count;
}

int64_t CommCounter::bytes(std::string_view group, Operation operation) const {
  return find_tally(tallies_, group, operation).bytes;
}

CommCounter::Tally CommCounter::total() const {
  Tally sum;
  for (const auto& [key, tally] : tallies_) {
    sum.count += tally.count;
    sum.bytes += tally.bytes;
  }
  return sum;
}

void CommCounter::record(const std::string& group, Operation operation, int64_t bytes) {
  for (CommCounter* counter : live_counters) {
    Tally& tally = counter->tallies_[{group, operation}];
    tally.count += 1;
    tally.bytes += bytes;
  }
}

}  // namespace braid
