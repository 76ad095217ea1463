#include "comm/static_graph.h"

#include <braid/error.h>

#include <utility>

namespace braid::detail {
namespace {

thread_local StaticGraph* running_graph = nullptr;

}  // namespace

StaticGraph::Step::Step(StaticGraph* graph) : graph_(graph), outer_(std::exchange(running_graph, graph)) {}

StaticGraph::Step::~Step() {
  running_graph = outer_;
  if (graph_ == nullptr) return;
  for (auto& [name, subject] : graph_->subjects_) {
    if (std::uncaught_exceptions() > exceptions_) subject.exchanges.resize(subject.complete);
    subject.complete = subject.exchanges.size();
    subject.next = 0;
  }
}

bool StaticGraph::recall(const std::string& subject, const at::Tensor& own, at::Tensor& result) {
  if (running_graph == nullptr) return false;
  auto& [exchanges, next, complete] = running_graph->subjects_[subject];
  if (next++ == exchanges.size()) {
    exchanges.push_back({own.defined() ? own.clone() : own, result});
    return false;
  }
  const Exchange& recorded = exchanges[next - 1];
  if (own.defined() && !own.equal(recorded.own)) {
    throw UsageError(
        "StepOptions::static_graph is set, but {} are not those of the first step with that option; leave it off in "
        "the steps that differ",
        subject);
  }
  result = recorded.result;
  return true;
}

}  // namespace braid::detail
