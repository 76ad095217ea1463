#pragma once

#include "pipeline/tracer/trace.h"

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail::tracer {

/// A tensor of that form without memory, which throws if its elements are read.
at::Tensor stand_in(const Form& form);
/// Takes the memory from a tensor, and leaves it such a stand-in.
void make_stand_in(const at::Tensor& tensor);

/// What an operator returns, short of the elements.
struct Outcome {
  struct Result {
    Form form;
    std::optional<size_t> shares;  ///< The tensor among the arguments whose memory it has.
    bool same = false;             ///< Whether it is that very tensor.
  };

  c10::Stack returned;  ///< Its tensors only mark the places of `results`.
  std::vector<Result> results;
};

/// Learns outcomes by running the operators on zeros, because many have no meta kernel outside Python. A call that is
/// like an earlier one does not run again, so a model of equal blocks costs one of them.
class Probe {
 public:
  /// `known` says which tensors among the arguments have elements that may be read. None is changed, nor any random
  /// generator. Throws a UsageError for an operator that turns elements into a shape or a C++ value.
  Outcome run(const c10::OperatorHandle& op, const c10::Stack& arguments, const std::vector<bool>& known);

  /// Forgets the outcomes that no `run` has asked for since the last call of this.
  void forget_unused() { unused_ = std::exchange(seen_, {}); }

 private:
  std::map<std::string, Outcome> seen_;
  std::map<std::string, Outcome> unused_;
};

}  // namespace braid::detail::tracer
