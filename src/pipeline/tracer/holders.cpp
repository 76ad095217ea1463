#include "pipeline/tracer/holders.h"

#include "nn/module_tree.h"
#include "torch_internals/tensor.h"

#include <map>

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

std::vector<StateNames> with_unused_state(std::vector<StateNames> shares, const torch::nn::Module& model) {
  StateNames distinct;
  std::set<TensorId> seen;
  for (const auto& items : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : items) {
      if (item.value().defined() && seen.insert(id_of(item.value())).second) distinct.insert(item.key());
    }
  }

  std::map<std::string, StateNames*> first_users;
  for (StateNames& share : shares) {
    for (const std::string& name : share) first_users.try_emplace(name, &share);
  }

  StateNames* latest = shares.data();
  for (const auto& item : model.named_modules("", /*include_self=*/true)) {
    for (const auto& own : {item.value()->named_parameters(false), item.value()->named_buffers(false)}) {
      for (const std::string& key : own.keys()) {
        const std::string name = item.key().empty() ? key : item.key() + "." + key;
        if (!distinct.contains(name)) continue;
        if (const auto user = first_users.find(name); user != first_users.end()) latest = user->second;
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

std::vector<std::shared_ptr<torch::nn::Module>> make_holders(const std::shared_ptr<torch::nn::Module>& model,
                                                             const std::vector<StateNames>& shares) {
  std::vector<std::shared_ptr<torch::nn::Module>> holders;
  const ModuleTree::Submodules originals = model->named_modules("", /*include_self=*/false);
  std::vector<ModuleTree> trees;
  std::map<std::string, std::vector<size_t>> users;
  for (size_t i = 0; i < shares.size(); ++i) {
    trees.emplace_back(*holders.emplace_back(std::make_shared<Holder>(model)), &originals);
    for (const std::string& name : shares[i]) users[name].push_back(i);
  }
  for (const auto& item : model->named_parameters()) {
    for (const size_t user : users[item.key()]) {
      const auto [owner, name] = trees[user].owner_of(item.key());
      owner->register_parameter(name, item.value(), item.value().requires_grad());
    }
  }
  for (const auto& item : model->named_buffers()) {
    for (const size_t user : users[item.key()]) {
      const auto [owner, name] = trees[user].owner_of(item.key());
      owner->register_buffer(name, item.value());
    }
  }
  return holders;
}

}  // namespace braid::detail::tracer
