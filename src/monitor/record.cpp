#include "monitor/record.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

namespace braid::detail {

std::string describe_operation(std::string_view operation, uint64_t number, std::string_view group) {
  return fmt::format("{} #{} of group '{}'", operation, number, group);
}

std::string describe_ranks(const std::vector<int>& ranks) {
  constexpr size_t kListed = 8;
  const auto listed = std::span(ranks).first(std::min(ranks.size(), kListed));
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s", fmt::join(listed, ", "),
                     ranks.size() > kListed ? fmt::format(" and {} more", ranks.size() - kListed) : "");
}

std::string Record::Entry::describe() const { return describe_operation(operation, number, group_log->name); }

Record::Waiting::Waiting(Record& record, const Entry& entry) : record_(record) {
  const std::scoped_lock lock(record_.mutex_);
  place_ = record_.waits_.insert(record_.waits_.end(), &entry);
}

Record::Waiting::~Waiting() {
  const std::scoped_lock lock(record_.mutex_);
  record_.waits_.erase(place_);
}

const std::shared_ptr<Record>& Record::of_this_thread() {
  thread_local const auto record = std::make_shared<Record>();
  return record;
}

std::shared_ptr<Record::GroupLog> Record::add_group(std::string key, std::string name) {
  auto group_log = std::make_shared<GroupLog>(GroupLog{std::move(key), std::move(name)});
  const std::scoped_lock lock(mutex_);
  std::erase_if(group_logs_, [](const auto& known) { return known.expired(); });
  group_logs_.push_back(group_log);
  return group_log;
}

Record::Entry Record::begin(const std::shared_ptr<GroupLog>& group_log, std::string_view operation, int peer) {
  const std::scoped_lock lock(mutex_);
  uint64_t& count = peer < 0 ? group_log->collectives : group_log->transfers[{operation, peer}];
  return recent_[begun_++ % recent_.size()] = {group_log, operation, ++count, peer};
}

void Record::set_step(int64_t step) {
  const std::scoped_lock lock(mutex_);
  step_ = step;
}

void Record::set_action(std::string action) {
  const std::scoped_lock lock(mutex_);
  action_ = std::move(action);
}

Status Record::status() const {
  const std::scoped_lock lock(mutex_);
  Status status;
  if (step_) status.position = fmt::format("step {}", *step_);
  if (!action_.empty()) status.position += fmt::format("{}action {}", step_ ? ", " : "", action_);
  for (size_t i = begun_ - std::min(begun_, recent_.size()); i < begun_; ++i) {
    status.recent.push_back(recent_[i % recent_.size()].describe());
  }
  for (const auto& known : group_logs_) {
    if (const auto group_log = known.lock()) status.entered[group_log->key] = group_log->collectives;
  }
  if (const Entry* entry = waits_.empty() ? nullptr : waits_.front()) {
    status.wait = {entry->describe(), entry->group_log->key, entry->number, entry->peer};
  }
  return status;
}

}  // namespace braid::detail
