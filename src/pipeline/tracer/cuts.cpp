#include "pipeline/tracer/cuts.h"

#include <braid/error.h>

#include "autograd/opaque.h"
#include "support/choices.h"
#include "torch_internals/tensor.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>

namespace braid::detail::tracer {
namespace {

int64_t elements(const Value& value) { return c10::multiply_integers(value.form.sizes); }

// A value crosses the cuts from `first` to `last`, where cut i lies before call i.
struct Life {
  size_t first = 0;
  std::optional<size_t> last;

  bool crosses(size_t cut) const { return last && first <= cut && cut <= *last; }
};

std::vector<Life> lives(const Trace& trace) {
  std::vector<Life> all(trace.values.size());
  const auto use = [&](int value, size_t call) {
    if (value != kNoValue && !trace.values[value].held.defined()) all[value].last = call;
  };
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    for (const int input : trace.calls[i].inputs) use(input, i);
    for (const int output : trace.calls[i].outputs) {
      if (output != kNoValue) all[output].first = i + 1;
    }
  }
  for (const int output : trace.outputs) use(output, trace.calls.size());
  return all;
}

bool uses_state(const Trace& trace, const Call& call) {
  return std::ranges::any_of(call.inputs,
                             [&](int input) { return !trace.values[trace.values[input].root].name.empty(); });
}

// The bytes of the values that cross each cut.
std::vector<int64_t> bytes_across(const Trace& trace) {
  const std::vector<Life> all = lives(trace);
  std::vector<int64_t> bytes(trace.calls.size() + 2);
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].crosses(all[i].first)) continue;
    const Value& value = trace.values[i];
    const int64_t size = elements(value) * static_cast<int64_t>(c10::elementSize(value.form.dtype));
    bytes[all[i].first] += size;
    bytes[*all[i].last + 1] -= size;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

// C++ modules have no hooks, so a submodule shows only in the use of its parameters and buffers. One that it shares
// with others counts only if it has none to itself, and then its n-th holder is taken to make its n-th use.
class Submodules {
 public:
  Submodules(const Trace& trace, const torch::nn::Module& model)
      : modules_(model.named_modules("", /*include_self=*/false)) {
    for (size_t i = 0; i < trace.calls.size(); ++i) {
      for (const int input : trace.calls[i].inputs) state_[id_of(trace.values[input].held)].uses.push_back(i);
    }
    for (const auto& items : {model.named_parameters(), model.named_buffers()}) {
      for (const auto& item : items) {
        if (item.value().defined()) state_[id_of(item.value())].names.push_back(item.key());
      }
    }
  }

  size_t first_use(const std::string& submodule) const {
    const torch::nn::Module& module = find(submodule);
    const auto is_inside = [prefix = submodule + "."](const std::string& name) { return name.starts_with(prefix); };
    std::set<std::pair<bool, size_t>> candidates;
    for (const Tensors& tensors : {module.parameters(), module.buffers()}) {
      for (const at::Tensor& tensor : tensors) {
        if (!tensor.defined()) continue;
        const auto& [names, uses] = state_.at(id_of(tensor));
        const size_t turn = std::ranges::find_if(names, is_inside) - names.begin();
        if (turn < uses.size()) candidates.emplace(!std::ranges::all_of(names, is_inside), uses[turn]);
      }
    }
    if (candidates.empty()) {
      throw UsageError(
          "cannot tell where '{}' begins, because forward uses no parameter or buffer of it; name a submodule that has "
          "one, or mark the cuts with pipe_split",
          submodule);
    }
    return candidates.begin()->second;
  }

 private:
  struct State {
    std::vector<std::string> names;  // One for each module that holds the tensor.
    std::vector<size_t> uses;        // The calls that take it.
  };

  const torch::nn::Module& find(const std::string& name) const {
    if (const auto* found = modules_.find(name)) return **found;
    if (modules_.is_empty()) {
      throw UsageError("the model has no submodule '{}', nor any other; mark cuts with pipe_split", name);
    }
    throw UsageError("split point '{}' is not a submodule of the model; {}", name, suggest(name, modules_.keys()));
  }

  torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>> modules_;
  std::map<TensorId, State> state_;
};

// Views that are sent to another stage arrive as copies, and no longer see each other's changes.
void refuse_severed_views(const Trace& trace, const std::vector<Segment>& segments) {
  std::map<int, size_t> last_writes;  // By root.
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    for (const int written : trace.calls[i].written) last_writes[trace.values[written].root] = i;
  }
  for (size_t index = 1; index < segments.size(); ++index) {
    std::set<int> sent;
    for (const int input : segments[index].inputs) {
      const int root = trace.values[input].root;
      const bool has_twin = !sent.insert(root).second || trace.values[root].held.defined();
      const auto write = last_writes.find(root);
      if (!has_twin || write == last_writes.end() || write->second < segments[index].begin) continue;
      throw UsageError(
          "cannot make cut {}: after it, {} changes in place a tensor of which another view is still in use; use the "
          "operator's out-of-place form, or cut elsewhere",
          index, trace.calls[write->second].op.schema().name());
    }
  }
}

}  // namespace

// Between the last use of another's state and the first use of its own, a submodule is taken to begin where the fewest
// bytes cross. The ranks of a tensor-parallel group may count different bytes, but must run a collective in the same
// stage, so no cut moves past an opaque call.
std::vector<size_t> find_submodules(const Trace& trace, const torch::nn::Module& model,
                                    const std::vector<std::string>& names) {
  const std::vector<int64_t> bytes = bytes_across(trace);
  const Submodules submodules(trace, model);
  std::vector<size_t> cuts;
  for (const std::string& name : names) {
    size_t best = submodules.first_use(name);
    for (size_t cut = best; cut > 0; --cut) {
      if (uses_state(trace, trace.calls[cut - 1]) || is_opaque_call(trace.calls[cut - 1].op)) break;
      if (bytes[cut - 1] < bytes[best]) best = cut - 1;
    }
    if (!cuts.empty() && best <= cuts.back()) {
      throw UsageError(
          "split point '{}' must begin after '{}'; list each point once, in the order that forward runs them", name,
          names[cuts.size() - 1]);
    }
    cuts.push_back(best);
  }
  return cuts;
}

std::vector<Segment> cut(const Trace& trace, const std::vector<size_t>& cuts) {
  const std::vector<Life> all = lives(trace);
  std::vector<Segment> segments = {{.inputs = trace.inputs}};
  for (const size_t at : cuts) segments.push_back({.begin = at});
  for (int value = 0; value < std::ssize(all); ++value) {
    size_t i = std::ranges::lower_bound(cuts, all[value].first) - cuts.begin();
    for (; i < cuts.size() && all[value].crosses(cuts[i]); ++i) segments[i + 1].inputs.push_back(value);
  }
  for (size_t i = 0; i < segments.size(); ++i) {
    segments[i].end = i < cuts.size() ? cuts[i] : trace.calls.size();
    segments[i].outputs = i < cuts.size() ? segments[i + 1].inputs : trace.outputs;
  }
  refuse_severed_views(trace, segments);

  for (Segment& segment : segments) {
    for (size_t i = segment.begin; i < segment.end; ++i) {
      std::vector<int>& spent = segment.spent.emplace_back();
      for (const auto* values : {&trace.calls[i].inputs, &trace.calls[i].outputs}) {
        std::ranges::copy_if(*values, std::back_inserter(spent),
                             [&](int value) { return value != kNoValue && !all[value].crosses(i + 1); });
      }
    }
  }
  return segments;
}

// Each element of a result costs a row of the operator's weight, unless that is only looked up.
double estimate_cost(const Trace& trace, const Segment& segment) {
  double cost = 0;
  for (const Call& call : segment.calls(trace)) {
    int64_t row = 1;
    bool looks_up = false;
    for (const int input : call.inputs) {
      const Value& root = trace.values[trace.values[input].root];
      looks_up |= root.form.dtype == at::kLong;
      if (!root.name.empty() && root.form.sizes.size() >= 2 && root.form.sizes[0] > 0) {
        row = std::max(row, elements(root) / root.form.sizes[0]);
      }
    }
    for (const int output : call.outputs) {
      if (output == kNoValue || trace.values[output].root != output) continue;
      cost += static_cast<double>(elements(trace.values[output]) * (looks_up ? 1 : row));
    }
  }
  return cost;
}

}  // namespace braid::detail::tracer
