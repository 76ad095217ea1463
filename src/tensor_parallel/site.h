#pragma once

#include <braid/nn/hooked.h>
#include <braid/nn/parameter.h>
#include <braid/tensor_parallel/styles.h>

#include <functional>
#include <string>

namespace braid::detail {

/// A module that a plan names, and what a style may do to it.
struct Site {
  std::string name;
  torch::nn::Module& module;
  Group group;
  /// Puts a hook around the module's forward.
  std::function<void(Hookable::Hook hook)> wrap;
  /// Cuts a parameter down to this rank's part of a dimension, which it returns.
  std::function<Range(const Parameter& parameter, int64_t dim, const Partition& partition)> shard;
};

void apply_style(const Style& style, const Site& site);

}  // namespace braid::detail
