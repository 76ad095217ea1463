// Times the fused operators beside their plain forms, on one thread. The two take turns, so both meet the same noise.
// Prints a Markdown table.
//
//   bench_kernels [products | experts | attention | head | split | step]...

#include <braid/models/llama.h>
#include <braid/nn/backward.h>
#include <braid/ops/adamw.h>
#include <braid/ops/allocator.h>
#include <braid/ops/experts.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include "timing.h"

#include <fmt/format.h>
#include <torch/torch.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace {

namespace ops = braid::ops;
using braid::Tensors;
using braid::bench::median;
using braid::bench::seconds;

struct Workload {
  const char* name;
  braid::LlamaConfig model;
  int64_t microbatch;
};

const std::vector<Workload> kWorkloads{
    {"debug",
     {.vocab_size = 2048, .dim = 256, .layers = 8, .heads = 16, .kv_heads = 16, .ffn_dim = 768, .seq_len = 256},
     2},
    {"small",
     {.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8, .kv_heads = 4, .ffn_dim = 1536, .seq_len = 512},
     1}};

/// Prints the median rate at which `run` does `work`, fused and plain.
void compare(const std::string& name, double work, const char* unit, int rounds, const std::function<void()>& run) {
  std::vector<double> fused;
  std::vector<double> plain;
  run();
  for (int round = 0; round < rounds; ++round) {
    fused.push_back(work / seconds(run));
    const ops::PlainScope scope;
    plain.push_back(work / seconds(run));
  }
  fmt::print("| {}, {} | {:.0f} | {:.0f} | {:.2f} |\n", name, unit, median(fused), median(plain),
             median(fused) / median(plain));
}

void products(const Workload& workload) {
  const braid::LlamaConfig& model = workload.model;
  const int64_t rows = workload.microbatch * model.seq_len;
  const auto input = at::randn({rows, model.dim}).requires_grad_();
  const auto weight = at::randn({model.ffn_dim, model.dim}).requires_grad_();
  const Tensors grad{at::randn({rows, model.ffn_dim})};
  compare(fmt::format("`{}`: a linear layer", workload.name), 6e-9 * static_cast<double>(rows * weight.numel()),
          "GFLOP/s", 21, [&] { braid::stage_backward({ops::linear(input, weight)}, grad, {input}); });
}

/// The plain form is one of LibTorch's products for each expert.
void experts(const Workload& workload) {
  constexpr int64_t kExperts = 16;
  const braid::LlamaConfig& model = workload.model;
  const auto weight = at::randn({kExperts, model.ffn_dim / 2, model.dim}).requires_grad_();
  for (const int64_t rows : {4, 256}) {
    const auto input = at::randn({kExperts * rows, model.dim}).requires_grad_();
    const auto counts = at::full({kExperts}, rows, at::kLong);
    const Tensors grad{at::randn({input.size(0), weight.size(1)})};
    compare(fmt::format("`{}`: a grouped product of 16 experts with {} rows each", workload.name, rows),
            6e-9 * static_cast<double>(rows * weight.numel()), "GFLOP/s", 11,
            [&] { braid::stage_backward({ops::grouped_linear(input, weight, counts)}, grad, {input}); });
  }
}

void attention(const Workload& workload) {
  const braid::LlamaConfig model = workload.model.resolved();
  const int64_t width = (model.heads + 2 * model.kv_heads) * model.head_dim;
  const auto qkv = at::randn({workload.microbatch, model.seq_len, width}).requires_grad_();
  const Tensors grad{at::randn({workload.microbatch, model.seq_len, model.dim})};
  const auto table = ops::RopeTable(ops::rope_frequencies(model.head_dim, 1e4)).rows(model.seq_len, at::kCPU);
  compare(fmt::format("`{}`: attention", workload.name), 6e-9 * static_cast<double>(grad[0].numel() * model.seq_len),
          "GFLOP/s", 21, [&] {
            const auto output = ops::packed_attention(qkv, model.heads, model.kv_heads, {.rope_table = table});
            braid::stage_backward({output}, grad, {qkv});
          });
}

void head(const Workload& workload) {
  const braid::LlamaConfig& model = workload.model;
  const int64_t tokens = workload.microbatch * model.seq_len;
  const auto input = at::randn({tokens, model.dim}).requires_grad_();
  const auto weight = (0.02 * at::randn({model.vocab_size, model.dim})).requires_grad_();
  const auto targets = at::randint(model.vocab_size, {tokens}, at::kLong);
  compare(fmt::format("`{}`: the head and the loss", workload.name),
          6e-9 * static_cast<double>(tokens * weight.numel()), "GFLOP/s", 11,
          [&] { ops::linear_cross_entropy(input, weight, targets).backward(); });
}

void compare_split(const Workload& workload, const char* kind, const braid::Layer& block) {
  const Tensors input{at::randn({workload.microbatch, workload.model.seq_len, workload.model.dim}).requires_grad_()};
  const Tensors grad{at::randn_like(input[0])};
  std::vector<double> ratios;
  for (int round = 0; round < 15; ++round) {
    Tensors output = block(input);
    const double whole = seconds([&] { braid::stage_backward(output, grad, input); });
    output = block(input);
    ratios.push_back(seconds([&] { braid::backward_weights(braid::backward_inputs(output, grad, input).second); }) /
                     whole);
  }
  fmt::print("| `{}`: a split backward of {}, speed over a whole one's | | | {:.2f} |\n", workload.name, kind,
             1 / median(ratios));
}

void split(const Workload& workload) {
  const braid::LlamaConfig& model = workload.model;
  const braid::Layer block = braid::llama_layers(model)[1];
  braid::initialize(block.parameters(), 0);
  compare_split(workload, "a block", block);

  namespace nn = torch::nn;
  nn::Sequential mlp(nn::LayerNorm(nn::LayerNormOptions({model.dim})), nn::Linear(model.dim, model.ffn_dim), nn::GELU(),
                     nn::Linear(model.ffn_dim, model.dim));
  compare_split(workload, "an MLP of stock modules",
                {"mlp", {mlp.ptr(), [&](const Tensors& x) { return Tensors{mlp->forward(x[0])}; }}});
}

void step(const Workload& workload) {
  constexpr int64_t kMicrobatches = 2;
  const braid::LlamaConfig& model = workload.model;
  const braid::Layers layers = braid::llama_layers(model);
  braid::initialize(braid::parameters(layers), 0);
  std::vector<Tensors> states;
  for (const auto& weight : braid::local_tensors(braid::parameters(layers))) {
    states.push_back({weight, at::zeros_like(weight), at::zeros_like(weight)});
  }
  const auto tokens = at::randint(model.vocab_size, {workload.microbatch, model.seq_len}, at::kLong);
  int64_t count = 0;
  compare(fmt::format("`{}`: a whole step", workload.name), static_cast<double>(kMicrobatches * tokens.numel()),
          "tokens/s", 3, [&] {
            for (int64_t i = 0; i < kMicrobatches; ++i) {
              ops::cross_entropy(braid::forward(layers, {tokens})[0], tokens.roll(1)).backward();
            }
            ++count;
            for (const Tensors& state : states) {
              ops::adamw(state[0], state[0].grad(), state[1], state[2], {.lr = 1e-4, .step = count});
              state[0].mutable_grad().reset();
            }
          });
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(const Workload&)> parts{{"products", products},   {"experts", experts},
                                                               {"attention", attention}, {"head", head},
                                                               {"split", split},         {"step", step}};
  std::vector<std::string> names(argv + 1, argv + argc);
  if (names.empty()) names = {"products", "experts", "attention", "head", "split", "step"};
  at::set_num_threads(1);
  ops::use_caching_allocator();
  fmt::print("| Forward and backward | braid | Plain ATen | Ratio |\n|---|---|---|---|\n");
  for (const std::string& name : names) {
    if (!parts.contains(name)) {
      fmt::print(stderr, "there is no part '{}'; choose from products, experts, attention, head, split and step\n",
                 name);
      return 2;
    }
    for (const Workload& workload : kWorkloads) parts.at(name)(workload);
  }
}
