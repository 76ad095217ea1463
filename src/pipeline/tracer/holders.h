#pragma once

#include "pipeline/tracer/cuts.h"

#include <memory>
#include <set>
#include <string>
#include <vector>

namespace braid::detail::tracer {

using StateNames = std::set<std::string>;

/// The names of the parameters and buffers that the segment uses.
StateNames state_used(const Trace& trace, const Segment& segment);

/// Adds to the layers' shares the parameters and buffers that none uses: each goes with the one registered before it.
/// A tied tensor has only its first name.
std::vector<StateNames> with_unused_state(std::vector<StateNames> shares, const torch::nn::Module& model);

/// Throws a UsageError if `forward` changes a parameter or buffer that several segments use, since each stage has its
/// own.
void refuse_divided_writes(const Trace& trace, const std::vector<Segment>& segments);

/// For each share, a module with those of the model's parameters and buffers, under the same names. Its `train` is the
/// model's.
std::vector<std::shared_ptr<torch::nn::Module>> make_holders(const std::shared_ptr<torch::nn::Module>& model,
                                                             const std::vector<StateNames>& shares);

}  // namespace braid::detail::tracer
