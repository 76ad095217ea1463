#include <braid/nn/sequence.h>
#include <braid/pipeline/tracer/holders.h>

#include <algorithm>

namespace braid::detail::tracer {
namespace {

class Holder : public torch::nn::Module {
 public:
  explicit Holder(std::shared_ptr<torch::nn::Module> model) : Module("TracedLayer"), model_(std::move(model)) {}

  void train(bool on = true) override { model_->train(on); }
  bool is_training() const noexcept override { return model_->is_training(); }

 private:
  std::shared_ptr<torch::nn::Module> model_;
};

}  // namespace

StateNames state_used(const Trace& trace, const Segment& segment) {
  StateNames names;
  const auto add = [&](const std::vector<int>& values) {
    for (const int value : values) {
      if (value != kNoValue && !trace.values[value].name.empty()) names.insert(trace.values[value].name);
    }
  };
  for (const Call& call : segment.calls(trace)) add(call.inputs);
  add(segment.outputs);
  return names;
}

std::vector<StateNames> divide_state(const Trace& trace, const std::vector<Segment>& segments,
                                     const torch::nn::Module& model) {
  std::vector<StateNames> shares;
  for (const Segment& segment : segments) shares.push_back(state_used(trace, segment));
  StateNames distinct;  // A tied tensor has only its first name in a trace.
  for (const Value& value : trace.values) distinct.insert(value.name);

  auto latest = shares.begin();
  for (const auto& item : model.named_modules("", /*include_self=*/true)) {
    for (const auto& own : {item.value()->named_parameters(false), item.value()->named_buffers(false)}) {
      for (const std::string& key : own.keys()) {
        const std::string name = item.key().empty() ? key : item.key() + "." + key;
        if (!distinct.contains(name)) continue;
        const auto user = std::ranges::find_if(shares, [&](const StateNames& share) { return share.contains(name); });
        if (user != shares.end()) latest = user;
        latest->insert(name);
      }
    }
  }
  return shares;
}

void refuse_divided_writes(const Trace& trace, const std::vector<Segment>& segments) {
  std::multiset<std::string> users;
  for (const Segment& segment : segments) users.merge(state_used(trace, segment));
  for (const Call& call : trace.calls) {
    for (const int written : call.written) {
      const std::string& name = trace.values[trace.values[written].root].name;
      if (users.count(name) < 2) continue;
      throw UsageError(
          "{} changes '{}', which forward uses on both sides of a cut; cut elsewhere, or give each side its own",
          call.op.schema().name(), name);
    }
  }
}

std::shared_ptr<torch::nn::Module> make_holder(const std::shared_ptr<torch::nn::Module>& model,
                                               const StateNames& names) {
  auto holder = std::make_shared<Holder>(model);
  for (const auto& item : model->named_parameters()) {
    if (!names.contains(item.key())) continue;
    const auto [owner, name] = owner_of(*holder, item.key());
    owner->register_parameter(name, item.value(), item.value().requires_grad());
  }
  for (const auto& item : model->named_buffers()) {
    if (!names.contains(item.key())) continue;
    const auto [owner, name] = owner_of(*holder, item.key());
    owner->register_buffer(name, item.value());
  }
  return holder;
}

}  // namespace braid::detail::tracer
