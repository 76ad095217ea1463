#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/pipeline/tracer/cuts.h>

#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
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

void check_is_submodule(const torch::nn::Module& model, const std::string& name) {
  const std::vector<std::string> names = model.named_modules("", /*include_self=*/false).keys();
  if (std::ranges::find(names, name) != names.end()) return;
  if (names.empty())
    throw UsageError("the model has no submodule '{}', nor any other; mark cuts with pipe_split", name);
  throw UsageError("split point '{}' is not a submodule of the model; {}", name, suggest(name, names));
}

// C++ modules have no hooks, so a submodule shows only in the use of its parameters and buffers. One that it shares
// with others counts only if it has none to itself, and then its n-th holder is taken to make its n-th use.
size_t first_use(const Trace& trace, const torch::nn::Module& model, const std::string& submodule) {
  std::map<const at::TensorImpl*, std::vector<size_t>> uses;
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    for (const int input : trace.calls[i].inputs) uses[trace.values[input].held.unsafeGetTensorImpl()].push_back(i);
  }
  std::map<const at::TensorImpl*, std::vector<bool>> holders;  // Whether each is inside the submodule.
  for (const auto& items : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : items) {
      if (!item.value().defined()) continue;
      holders[item.value().unsafeGetTensorImpl()].push_back(item.key().starts_with(submodule + "."));
    }
  }
  std::set<std::pair<bool, size_t>> candidates;
  for (const auto& [tensor, inside] : holders) {
    const size_t turn = std::ranges::find(inside, true) - inside.begin();
    const bool shared = std::ranges::find(inside, false) != inside.end();
    if (turn < inside.size() && turn < uses[tensor].size()) candidates.emplace(shared, uses[tensor][turn]);
  }
  if (candidates.empty()) {
    throw UsageError(
        "cannot tell where '{}' begins, because forward uses no parameter or buffer of it; name a submodule that has "
        "one, or mark the cuts with pipe_split",
        submodule);
  }
  return candidates.begin()->second;
}

// Views that are sent to another stage arrive as copies, and no longer see each other's changes.
void refuse_severed_views(const Trace& trace, const Segment& segment, size_t index) {
  for (const Call& call : std::span(trace.calls).subspan(segment.begin)) {
    for (const int written : call.written) {
      const int root = trace.values[written].root;
      const auto copies = std::ranges::count(segment.inputs, root, [&](int input) { return trace.values[input].root; });
      if (copies < (trace.values[root].held.defined() ? 1 : 2)) continue;
      throw UsageError(
          "cannot make cut {}: after it, {} changes in place a tensor of which another view is still in use; use the "
          "operator's out-of-place form, or cut elsewhere",
          index, call.op.schema().name());
    }
  }
}

}  // namespace

// Between the last use of another's state and the first use of its own, a submodule is taken to begin where the fewest
// bytes cross.
std::vector<size_t> find_submodules(const Trace& trace, const torch::nn::Module& model,
                                    const std::vector<std::string>& names) {
  const std::vector<Life> all = lives(trace);
  const auto bytes_across = [&](size_t cut) {
    size_t bytes = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].crosses(cut)) bytes += elements(trace.values[i]) * c10::elementSize(trace.values[i].form.dtype);
    }
    return bytes;
  };

  std::vector<size_t> cuts;
  for (const std::string& name : names) {
    check_is_submodule(model, name);
    size_t best = first_use(trace, model, name);
    for (size_t cut = best; cut > 0 && !uses_state(trace, trace.calls[cut - 1]); --cut) {
      if (bytes_across(cut - 1) < bytes_across(best)) best = cut - 1;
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
  for (const size_t at : cuts) {
    Segment next{.begin = at};
    for (int value = 0; value < std::ssize(all); ++value) {
      if (all[value].crosses(at)) next.inputs.push_back(value);
    }
    refuse_severed_views(trace, next, segments.size());
    segments.back().end = at;
    segments.back().outputs = next.inputs;
    segments.push_back(std::move(next));
  }
  segments.back().end = trace.calls.size();
  segments.back().outputs = trace.outputs;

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
