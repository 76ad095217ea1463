#include "run/expert_loads.h"

#include "report/expert_loads.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

namespace braid::train {

std::vector<std::string> routed_blocks(const Model& model) {
  std::vector<std::string> names;
  for (int64_t block = 0; block < model.decoder.layers; ++block) {
    if (model.decoder.is_routed(block)) names.push_back(fmt::format("{}.{}", model.decoder.family.names.blocks, block));
  }
  return names;
}

at::Tensor collect_loads(const Model& model, const RoutingLog& log, const Group& stages) {
  const auto options = at::dtype(at::kDouble).device(stages.device());
  if (!model.decoder.experts) return at::empty({0}, options);
  const at::Tensor elsewhere = at::zeros({model.decoder.experts->routing.experts + 1}, options);
  Tensors parts;
  for (const std::string& block : routed_blocks(model)) {
    const auto own = log.routers().find(router_of(block));
    if (own == log.routers().end()) {
      parts.push_back(elsewhere);
    } else {
      parts.insert(parts.end(), {own->second.counts(), own->second.balance_loss().unsqueeze(0)});
    }
  }
  at::Tensor all = at::cat(parts);
  stages.all_reduce(all).wait();
  return all;
}

std::vector<BlockLoad> block_loads(const Model& model, const at::Tensor& collected) {
  std::vector<BlockLoad> loads;
  const auto* next = collected.const_data_ptr<double>();
  for (const std::string& block : routed_blocks(model)) {
    BlockLoad& load = loads.emplace_back(BlockLoad{block});
    for (int64_t expert = 0; expert < model.decoder.experts->routing.experts; ++expert)
      load.counts.push_back(static_cast<int64_t>(*next++));
    load.balance_loss = *next++;
  }
  return loads;
}

bool records_expert_loads(const Job& job, int64_t step) {
  if (!job.model.decoder.experts) return false;
  const int64_t experts = std::ssize(routed_blocks(job.model)) * job.model.decoder.experts->routing.experts;
  const int64_t interval = job.config.given.contains("metrics.expert_load_interval")
                               ? job.config.metrics.expert_load_interval
                               : at::ceil_div(experts, report::kFewExperts);
  return interval > 0 && (step == 1 || step % interval == 0 || step == job.config.training.steps);
}

}  // namespace braid::train
