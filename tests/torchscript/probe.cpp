// Trains an exported module on two ranks, in each of the given layouts.
//
//   script_probe FOLDER FIRST_STAGE SECOND_STAGE LAYOUT...
//
// FOLDER holds model.pt and batches.pt, a list of tuples of inputs. Each rank, or each microbatch, takes half of a
// batch. For each layout the probe writes LAYOUT.pt, the trained module, and LAYOUT.RANK.gradients.pt, a list with
// each step's gradients by name. It prints the names of the layers that `script_layers` makes by default.

#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/nn/gather.h>
#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/script_layers.h>
#include <braid/pipeline/tracer.h>

#include "nn/script_values.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <torch/csrc/jit/serialization/import.h>
#include <torch/serialize.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace braid::test {
namespace {

struct Job {
  std::filesystem::path folder;
  std::vector<std::string> stages;
  std::string layout;
  Group world;

  torch::jit::Module load() const { return torch::jit::load(folder / "model.pt"); }

  std::vector<Tensors> batches() const {
    std::ifstream file(folder / "batches.pt", std::ios::binary);
    const c10::IValue all = torch::pickle_load({std::istreambuf_iterator<char>(file), {}});
    std::vector<Tensors> batches;
    for (const c10::IValue& batch : all.toListRef()) batches.push_back(detail::script_outputs(batch));
    return batches;
  }

  Tensors own_half(Tensors batch) const {
    for (at::Tensor& input : batch) input = input.chunk(2)[world.rank()];
    return batch;
  }

  void train(const ModelRef& model, const Parameters& parameters,
             const std::function<void(const Tensors& batch)>& backward) const {
    c10::List<c10::Dict<std::string, at::Tensor>> steps;
    for (const Tensors& batch : batches()) {
      backward(batch);
      c10::Dict<std::string, at::Tensor> gradients;
      for (const Parameter& parameter : parameters) {
        const at::Tensor& gradient = parameter.local().grad();
        if (gradient.defined()) gradients.insert(parameter.name(), parameter.gather(gradient));
      }
      steps.push_back(gradients);
      descend(parameters, 0.01);
    }
    const std::vector<char> bytes = torch::pickle_save(steps);
    std::ofstream(folder / fmt::format("{}.{}.gradients.pt", layout, world.rank()), std::ios::binary)
        .write(bytes.data(), std::ssize(bytes));
    const torch::jit::Module plain = load();
    gather_model(model, plain, world, 0);
    if (world.rank() == 0) plain.save(folder / (layout + ".pt"));
  }
};

at::Tensor script_loss(const Tensors& outputs, const Tensors& /*targets*/ = {}) {
  at::Tensor loss = at::zeros({}, at::kDouble);
  for (const at::Tensor& output : outputs) loss = output.defined() ? loss + output.square().mean() : loss;
  return loss;
}

void replicate(const Job& job) {
  torch::jit::Module module = job.load();
  DataParallel model(module, job.world);
  job.train(module, model.parameters(), [&](const Tensors& batch) {
    const Tensors half = job.own_half(batch);
    const std::vector<c10::IValue> inputs(half.begin(), half.end());
    // Called directly, the module runs in TorchScript's profiling executor.
    script_loss(detail::script_outputs(job.layout == "direct" ? module.forward(inputs) : model(inputs))).backward();
  });
  if (job.world.rank() == 0) module.save(job.folder / (job.layout + ".pt"));
}

void shard(const Job& job) {
  const Layers layers = job.layout == "whole" ? Layers{Layer("", job.load())} : script_layers(job.load());
  if (job.layout == "recomputed") recompute(layers, Recompute::Selective);
  job.train(layers, fully_shard(layers, job.world).parameters(),
            [&](const Tensors& batch) { script_loss(forward(layers, job.own_half(batch))).backward(); });
}

void cut(const Job& job) {
  const torch::jit::Module module = job.load();
  const Stages stages = job.layout == "tracer" ? trace(module, job.batches()[0], {job.stages[1]})
                        : job.layout == "1F1B" ? split(script_layers(module, job.stages), {job.stages[1]})
                                               : balance(script_layers(module), 4);
  Pipeline pipeline(stages, job.layout == "tracer" ? "GPipe" : job.layout, 2, job.world, script_loss);
  job.train(module, pipeline.parameters(),
            [&](const Tensors& batch) { pipeline.step({.inputs = batch}, {.loss = StepOptions::Loss::SampleMean}); });
}

void probe(const std::vector<std::string>& words) {
  for (const Layer& layer : script_layers(Job{words.at(0)}.load())) std::cout << layer.name() << '\n';
  for (const std::string& layout : std::span(words).subspan(3)) {
    std::cerr << layout << '\n';
    const bool is_sharded = layout == "fsdp" || layout == "whole" || layout == "recomputed";
    const auto run = layout == "ddp" || layout == "direct" ? replicate : is_sharded ? shard : cut;
    on_ranks(2, [&](const Group& world) { run({words[0], {words[1], words[2]}, layout, world}); });
  }
}

}  // namespace
}  // namespace braid::test

int main(int argc, char** argv) try {
  braid::test::probe({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
