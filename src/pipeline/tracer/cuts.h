#pragma once

#include "pipeline/tracer/trace.h"

#include <torch/nn/module.h>

#include <span>
#include <string>
#include <vector>

namespace braid::detail::tracer {

/// A run of a trace's calls.
struct Segment {
  size_t begin = 0;
  size_t end = 0;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<std::vector<int>> spent;  ///< For each call, the values that nothing after it needs.

  std::span<const Call> calls(const Trace& trace) const { return std::span(trace.calls).subspan(begin, end - begin); }
};

/// The call with which each of the submodules `names` begins. Throws a UsageError unless they begin in that order.
std::vector<size_t> find_submodules(const Trace& trace, const torch::nn::Module& model,
                                    const std::vector<std::string>& names);

/// The segments before, between and after `cuts`, with the values that cross each.
std::vector<Segment> cut(const Trace& trace, const std::vector<size_t>& cuts);

/// A rough count of the operations in the segment's forward.
double estimate_cost(const Trace& trace, const Segment& segment);

}  // namespace braid::detail::tracer
