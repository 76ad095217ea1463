#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

using Clock = std::chrono::steady_clock;

/// What a rank is doing, as the others are told.
struct Status {
  struct Wait {
    std::string operation;  ///< Empty if the rank waits for nothing.
    std::string group;      ///< The key of the operation's group.
    uint64_t number = 0;
    int peer = -1;  ///< The other end of a transfer, as a rank of the job.
  };

  std::string host;
  std::string position;                     ///< "step 3, action 1B2", or as much of that as is known.
  std::vector<std::string> recent;          ///< The last operations that it began, oldest first.
  std::map<std::string, uint64_t> entered;  ///< How many collectives it has begun, by the key of each of its groups.
  Wait wait;
  bool done = false;  ///< Whether the rank has destroyed its groups without an error.
  bool oom = false;   ///< Whether the OOM killer has just killed a process on the rank's host.
};

/// The small record that a rank always keeps of where it is. Any thread may use it.
class Record {
 public:
  /// A group, and how many operations of each kind this rank has begun in it.
  struct GroupLog {
    std::string key;
    std::string name;
    uint64_t collectives = 0;
    std::map<std::pair<std::string_view, int>, uint64_t> transfers;
  };

  struct Entry {
    std::shared_ptr<const GroupLog> group_log;
    std::string_view operation;
    uint64_t number = 0;
    int peer = -1;

    std::string describe() const;
  };

  /// Shows in the record that a thread waits for an operation.
  class Waiting {
   public:
    Waiting(Record& record, const Entry& entry);
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Record& record_;
    std::list<const Entry*>::iterator place_;
  };

  /// The record of the rank that this thread runs.
  static const std::shared_ptr<Record>& of_this_thread();

  std::shared_ptr<GroupLog> add_group(std::string key, std::string name);
  /// Numbers an operation, whose name must be a literal. A collective has no `peer`.
  Entry begin(const std::shared_ptr<GroupLog>& group_log, std::string_view operation, int peer = -1);

  void set_step(int64_t step);
  /// Records the pipeline action that the rank runs. `action` is empty between actions.
  void set_action(std::string action);

  Status status() const;

 private:
  mutable std::mutex mutex_;
  std::optional<int64_t> step_;
  std::string action_;
  std::vector<std::weak_ptr<const GroupLog>> group_logs_;
  std::array<Entry, 3> recent_;
  size_t begun_ = 0;
  std::list<const Entry*> waits_;
};

/// An operation, for messages: "all_reduce #3 of group 'dp'". Each kind of traffic is numbered from 1.
std::string describe_operation(std::string_view operation, uint64_t number, std::string_view group);

/// Ranks, for messages: "rank 4", "ranks 4, 6", or the first of many and how many more.
std::string describe_ranks(const std::vector<int>& ranks);

}  // namespace braid::detail
