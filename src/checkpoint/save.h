#pragma once

#include <braid/checkpoint/checkpoint.h>

#include "checkpoint/manifest.h"

#include <c10/util/FunctionRef.h>

namespace braid::detail {

/// Runs `work` on every rank, and returns all of their results. If it throws on any, every rank throws the first error.
std::vector<std::string> together(const Group& world, c10::function_ref<std::string()> work);
/// The same for work that only rank 0 does.
void on_first_rank(const Group& world, c10::function_ref<void()> work);
/// The same, and every rank gets the result.
std::string from_first_rank(const Group& world, c10::function_ref<std::string()> work);

/// One rank's share of a checkpoint. Each box that several ranks have is in the share of only one.
class Share {
 public:
  /// Collective. Without `copy`, the state must not change until `write` returns.
  Share(const State& state, const Group& world, bool copy);

  /// Collective over a group of the same ranks.
  void write(const std::filesystem::path& folder, const Group& world);

 private:
  void write_file(const std::filesystem::path& path);

  Manifest manifest_;  // Has this rank's boxes.
  NamedTensors boxes_;
  mode_t mode_;
};

}  // namespace braid::detail
