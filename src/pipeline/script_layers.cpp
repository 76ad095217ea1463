#include <braid/nn/script_module.h>
#include <braid/pipeline/script_layers.h>

#include "nn/own_casts.h"
#include "nn/parameter_state.h"
#include "nn/script_values.h"
#include "pipeline/tracer/holders.h"
#include "support/choices.h"
#include "torch_internals/script_graph.h"

#include <algorithm>
#include <unordered_map>

namespace braid {
namespace {

using detail::ScriptGraph;

/// Where a layer begins.
struct ScriptCut {
  std::string name;
  size_t statement = 0;
};

/// Why no layer can begin at `cut` after one that begins at `previous`, or nothing if one can.
std::optional<std::string> obstacle_between(const ScriptGraph& graph, const ScriptCut& previous, const ScriptCut& cut) {
  if (cut.statement < previous.statement) {
    return fmt::format("forward runs it before '{}'; list the names in the order that forward runs them",
                       previous.name);
  }
  if (cut.statement == previous.statement) {
    return fmt::format(
        "it begins in the same statement as '{}', and an if, a loop or a with is not divided; name one of the two, or "
        "use braid::trace_layers, which follows the branches that its inputs take",
        previous.name);
  }
  if (cut.statement == graph.size()) return "forward computes nothing from there on; cut elsewhere";
  const auto obstacle = graph.obstacle_to(cut.statement);
  return obstacle ? std::optional(*obstacle + "; cut elsewhere") : std::nullopt;
}

[[noreturn]] void refuse_cut(const std::string& name, const std::string& obstacle) {
  throw UsageError("cannot cut the TorchScript module before '{}': {}", name, obstacle);
}

std::vector<ScriptCut> named_cuts(const ScriptGraph& graph, const torch::nn::Module& model,
                                  const std::vector<std::string>& names) {
  const auto submodules = model.named_modules("", /*include_self=*/false);
  std::vector<ScriptCut> cuts;
  for (const std::string& name : names) {
    if (submodules.is_empty()) throw UsageError("the TorchScript module has no submodule '{}', nor any other", name);
    if (!submodules.contains(name)) {
      throw UsageError("'{}' is not a submodule of the TorchScript module; {}", name,
                       detail::suggest(name, submodules.keys()));
    }
    if (std::ranges::count(names, name) > 1) refuse_cut(name, "it is named twice; list each submodule once");
    const auto begin = graph.begin_of(name);
    if (!begin) refuse_cut(name, "forward never uses it; name a submodule that forward calls");
    const ScriptCut cut{name, *begin};
    if (const auto obstacle = cuts.empty() ? std::nullopt : obstacle_between(graph, cuts.back(), cut))
      refuse_cut(name, *obstacle);
    cuts.push_back(cut);
  }
  return cuts;
}

bool is_module_list(const std::shared_ptr<torch::nn::Module>& module) {
  return module->name() == "ModuleList" || module->name() == "Sequential" || module->name() == "ModuleDict";
}

void collect_blocks(const std::shared_ptr<torch::nn::Module>& module, const std::string& prefix,
                    std::vector<std::string>& names) {
  for (const auto& child : module->named_children()) {
    const std::string name = detail::qualified_name(prefix, child.key());
    if (child.value()->parameters().empty()) continue;
    // An item of a list is a block, unless it is a list that cannot be called.
    const bool opens = is_module_list(module) ? is_module_list(child.value()) && child.value()->name() != "Sequential"
                                              : std::ranges::any_of(child.value()->modules(), is_module_list);
    if (opens) {
      collect_blocks(child.value(), name, names);
    } else {
      names.push_back(name);
    }
  }
}

std::vector<ScriptCut> default_cuts(const ScriptGraph& graph, const std::shared_ptr<torch::nn::Module>& model) {
  std::vector<std::string> names;
  collect_blocks(model, "", names);
  std::vector<ScriptCut> wanted;
  for (const std::string& name : names) {
    if (const auto begin = graph.begin_of(name)) wanted.push_back({name, *begin});
  }
  if (wanted.empty()) return {{model->name()}};
  std::ranges::stable_sort(wanted, {}, &ScriptCut::statement);

  std::vector<ScriptCut> cuts;
  for (const ScriptCut& cut : wanted) {
    if (cuts.empty() || !obstacle_between(graph, cuts.back(), cut)) cuts.push_back(cut);
  }
  // A single layer would save no memory.
  if (cuts.size() == 1 && wanted.size() > 1) {
    refuse_cut(wanted[1].name, obstacle_between(graph, wanted[0], wanted[1]).value_or("") +
                                   ". No other default cut can be made either; braid::DataParallel needs none");
  }
  return cuts;
}

/// For each part, the names of the parameters and buffers that it uses. A tied tensor has only its first name.
std::vector<detail::tracer::StateNames> names_of_state(const std::vector<ScriptGraph::Part>& parts,
                                                       const torch::nn::Module& model) {
  std::unordered_map<detail::TensorId, std::string> names;
  for (const auto& items : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : items) names.try_emplace(detail::id_of(item.value()), item.key());
  }
  std::vector<detail::tracer::StateNames> shares(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const at::Tensor& tensor : parts[i].state) {
      if (const auto found = names.find(detail::id_of(tensor)); found != names.end()) shares[i].insert(found->second);
    }
  }
  return shares;
}

c10::Stack received_values(const torch::jit::Module& module, const std::string& layer, Tensors inputs) {
  if (inputs.empty() || !inputs.back().defined() || inputs.back().scalar_type() != at::kByte) {
    throw UsageError("layer '{}' takes the outputs of the layer before it; run all of the script's layers, in order",
                     layer);
  }
  c10::Stack stack = detail::unpack_script_values(std::move(inputs), module);
  stack.insert(stack.begin(), module._ivalue());
  return stack;
}

}  // namespace

Layers script_layers(const torch::jit::Module& module, const std::vector<std::string>& names) {
  detail::refuse_frozen_script(module);
  const auto model = std::make_shared<ScriptModuleImpl>(module);
  const ScriptGraph graph(module);
  const std::vector<ScriptCut> cuts = names.empty() ? default_cuts(graph, model) : named_cuts(graph, *model, names);

  std::vector<ScriptGraph::Part> parts;
  for (size_t i = 0; i < cuts.size(); ++i) {
    parts.push_back(
        graph.part(i == 0 ? 0 : cuts[i].statement, i + 1 < cuts.size() ? cuts[i + 1].statement : graph.size()));
  }
  const auto holders =
      detail::tracer::make_holders(model, detail::tracer::with_unused_state(names_of_state(parts, *model), *model));

  Layers layers;
  for (size_t i = 0; i < cuts.size(); ++i) {
    const auto run_part = [module, run = parts[i].function, name = cuts[i].name, first = i == 0,
                           last = i + 1 == cuts.size()](Tensors inputs) {
      const c10::IValue result =
          run(first ? detail::script_arguments(module, inputs) : received_values(module, name, std::move(inputs)));
      return last ? detail::script_outputs(result) : detail::pack_script_values(result.toTupleRef().elements().vec());
    };
    Layer::Body body(holders[i], detail::WithOwnCasts{run_part});
    body.global_names = true;
    layers.emplace_back(cuts[i].name, std::move(body)).set_cost(static_cast<double>(parts[i].multiplied));
  }
  return layers;
}

}  // namespace braid
