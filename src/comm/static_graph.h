#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

namespace braid::detail {

/// What the hosts have told each other about the graph of a step that repeats: the shapes between stages, the lengths
/// of shards, the parameters that get gradients.
///
/// A host that waits for such an exchange cannot run ahead of its GPU. The result of an exchange is a function of the
/// ranks' inputs. So the first step records each result, and in later steps each rank only checks that its own input
/// is unchanged. If no rank throws, the recorded result is the right one.
class StaticGraph {
 public:
  /// While a `Step` exists, this thread's exchanges are those of `graph`. With a null `graph`, all of them take place.
  class Step {
   public:
    explicit Step(StaticGraph* graph);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    /// A step that throws takes back what it has recorded.
    ~Step();

   private:
    StaticGraph* graph_;
    StaticGraph* outer_;
    int exceptions_ = std::uncaught_exceptions();
  };

  /// Stands for the step's next exchange about `subject`, to which this rank's input is `own`, if it has any. Returns
  /// true, and points `result` to the recorded one, if an earlier step has made the exchange. Otherwise the caller
  /// must make it, into the tensor `result`. Throws a UsageError if `own` has changed.
  static bool recall(const std::string& subject, const at::Tensor& own, at::Tensor& result);

 private:
  struct Exchange {
    at::Tensor own;
    at::Tensor result;
  };
  struct Subject {
    std::vector<Exchange> exchanges;
    size_t next = 0;
    size_t complete = 0;  // How many of the exchanges are from steps that have ended.
  };

  std::map<std::string, Subject> subjects_;
};

}  // namespace braid::detail
