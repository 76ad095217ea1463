#include "data_parallel/sparse_gradients.h"

#include "nn/parameter_state.h"

#include <ATen/ATen.h>
#include <torch/nn/modules/embedding.h>

namespace braid::detail {
namespace {

struct Rows {
  at::Tensor indices;
  at::Tensor values;

  static Rows empty(const at::Tensor& table, int64_t count) {
    std::vector<int64_t> shape = table.sizes().vec();
    shape.front() = count;
    return {at::empty({count}, table.options().dtype(at::kLong)), at::empty(shape, table.options())};
  }
};

void find_sparse_tables(const torch::nn::Module& module, Tensors& tables) {
  if (const auto* single = module.as<torch::nn::Embedding>(); single != nullptr && single->options.sparse())
    tables.push_back(single->weight);
  if (const auto* bag = module.as<torch::nn::EmbeddingBag>(); bag != nullptr && bag->options.sparse())
    tables.push_back(bag->weight);
  for (const auto& child : module.children()) find_sparse_tables(*child, tables);
}

}  // namespace

bool has_rows(const at::Tensor& gradient) {
  return gradient.defined() && gradient.is_sparse() && gradient.sparse_dim() == 1;
}

Tensors sparse_tables(const std::vector<std::shared_ptr<torch::nn::Module>>& modules) {
  Tensors tables;
  for (const auto& module : modules) find_sparse_tables(*module, tables);
  return tables;
}

Tensors sum_rows(const Parameters& parameters, Tensors gradients, double scale, const Group& group) {
  std::vector<Rows> own;
  std::vector<int64_t> own_counts;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (gradients[i].defined() && gradients[i].requires_grad()) refuse_gradient_with_graph(parameters[i]);
    if (gradients[i].defined() && scale != 0) {
      const at::Tensor once_each = std::exchange(gradients[i], {}).coalesce();
      own.push_back({once_each.indices()[0], once_each.values() * scale});
    } else {
      own.push_back(Rows::empty(parameters[i].local(), 0));
    }
    own_counts.push_back(own.back().indices.numel());
  }
  const at::Tensor counts = at::empty({group.size(), std::ssize(own)}, at::kLong);
  group.all_gather(counts, at::tensor(own_counts)).wait();

  std::vector<Rows> all;
  std::vector<Future> gathers;
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    const at::Tensor by_rank = counts.select(1, i).contiguous();
    const Rows& rows = all.emplace_back(Rows::empty(parameters[i].local(), by_rank.sum().item<int64_t>()));
    gathers.push_back(group.all_gather_uneven({rows.indices, rows.values}, {own[i].indices, own[i].values},
                                              at::IntArrayRef(by_rank.const_data_ptr<int64_t>(), group.size())));
  }
  Future::all(std::move(gathers)).wait();

  // The indices are in range, since autograd made them, and checking them would make the host wait for a GPU.
  for (size_t i = 0; i < all.size(); ++i) {
    const at::Tensor& table = parameters[i].local();
    gradients[i] = at::_sparse_coo_tensor_unsafe(all[i].indices.unsqueeze(0), all[i].values, table.sizes(),
                                                 table.options().layout(at::kSparse))
                       .coalesce();
  }
  return gradients;
}

}  // namespace braid::detail
