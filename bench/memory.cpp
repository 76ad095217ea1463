// Measures the peak of the bytes that tensors hold on the fullest rank: FSDP's model state beside its bound, each
// schedule's activations beside the simulator's, and what a larger microbatch adds beside the size of its logits.
// bench/context.py launches the part `context`.

#include <braid/comm/init.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/launch/launch.h>
#include <braid/models/context_plan.h>
#include <braid/models/llama.h>
#include <braid/ops/ops.h>
#include <braid/optim/adamw.h>
#include <braid/pipeline/pipeline.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/simulator.h>

#include <ATen/ATen.h>
#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdio>
#include <span>

namespace {

constexpr double kMegabyte = 1 << 20;

/// Hears of every tensor's memory on this thread, through LibTorch's interface for profilers.
class Peak : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*pointer*/, int64_t /*change*/, size_t held, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    now_ = held;
    peak_ = std::max(peak_.load(), held);
  }
  bool memoryProfilingEnabled() const override { return true; }

  /// Starts a new peak, and returns the present megabytes.
  double restart() { return static_cast<double>(peak_ = now_.load()) / kMegabyte; }
  double megabytes() const { return static_cast<double>(peak_) / kMegabyte; }

 private:
  std::atomic<size_t> now_ = 0;
  std::atomic<size_t> peak_ = 0;
};

double largest(double value, const braid::Group& world) {
  const at::Tensor tensor = at::scalar_tensor(value, at::kDouble);
  world.all_reduce(tensor, braid::Reduce::Max).wait();
  return tensor.item<double>();
}

// From the first layer's construction to the end of the third step. The batch is tiny, so that activations do not
// count.
void model_state(const braid::Group& world, const Peak& peak) {
  const braid::Layers layers =
      braid::llama_layers({.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8, .kv_heads = 4, .ffn_dim = 1536});
  const braid::Parameters parameters = braid::fully_shard(layers, world).parameters();
  braid::initialize(parameters, 0);
  braid::AdamW optimizer(parameters, {});
  const at::Tensor tokens = at::zeros({1, 4}, at::kLong);
  for (int step = 0; step < 3; ++step) {
    for (int microbatch = 0; microbatch < 2; ++microbatch)
      braid::ops::cross_entropy(braid::forward(layers, {tokens})[0], tokens).backward();
    optimizer.step();
    optimizer.zero_grad();
  }

  double all = 0;
  double unit = 0;
  for (const braid::Layer& layer : layers) {
    double own = 0;
    for (const braid::Parameter& parameter : layer.parameters())
      own += static_cast<double>(c10::multiply_integers(parameter.shape()));
    all += own;
    unit = std::max(unit, own);
  }
  const double bound = ((16 * all / world.size()) + (2 * 4 * unit)) / kMegabyte;
  const double measured = largest(peak.megabytes(), world);
  if (world.rank() == 0)
    fmt::print("| {} | {:.0f} | {:.0f} | {:.2f} |\n", world.size(), measured, bound, measured / bound);
}

// The layers are equal blocks, and the gradients exist before the step that is measured.
void activations(const braid::Group& world, Peak& peak) {
  constexpr int kMicrobatches = 16;
  const at::Tensor batch = at::randn({kMicrobatches, 128, 128});
  for (const std::string& name : braid::schedule::names()) {
    const braid::Layers model =
        braid::llama_layers({.vocab_size = 2, .dim = 128, .layers = 4L * world.size(), .heads = 4, .ffn_dim = 384});
    const auto plan = braid::schedule::generate(name, {.ranks = world.size(), .microbatches = kMicrobatches});
    braid::Pipeline pipeline(
        braid::balance({model.begin() + 1, model.end() - 2}, plan.stages()), plan, world,
        [](const braid::Tensors& outputs, const braid::Tensors& /*targets*/) { return outputs[0].mean(); });
    braid::initialize(pipeline.parameters(), 0);
    pipeline.step({{batch}});
    const double before = peak.restart();
    pipeline.step({{batch}});
    const double measured = largest(peak.megabytes() - before, world);
    const double simulated = braid::schedule::simulate(plan).peak_activations * world.size() / plan.stages();
    if (world.rank() == 0) fmt::print("| {} | {} | {:g} | {:.1f} |\n", world.size(), name, simulated, measured);
  }
}

// Returns the peak megabytes of a step on `samples` sequences, above what is held between steps.
double peak_of_step(const braid::Layers& layers, int64_t samples, int64_t seq_len, Peak& peak) {
  const at::Tensor tokens = at::arange(samples * seq_len).view({samples, seq_len});
  const double before = peak.restart();
  braid::NamedTensors named = {{braid::kTargets, tokens}};
  const braid::Tensors outputs = braid::forward(layers, {tokens}, named);
  (layers.back().adds_loss() ? named.at(braid::kAddedLoss) : braid::ops::cross_entropy(outputs[0], tokens)).backward();
  return peak.megabytes() - before;
}

// The model is small beside its vocabulary, and the gradients exist before the steps that are measured.
void logits(Peak& peak) {
  constexpr int64_t kSeqLen = 128;
  constexpr int64_t kSamples = 8;
  const braid::DecoderConfig config{.vocab_size = 150000, .dim = 64, .layers = 1, .heads = 4, .ffn_dim = 192};
  const double added = static_cast<double>((kSamples - 1) * kSeqLen * config.vocab_size * sizeof(float)) / kMegabyte;
  for (const auto& [name, output] :
       {std::pair("the loss", braid::DecoderOutput::Loss), std::pair("logits", braid::DecoderOutput::Logits)}) {
    const braid::Layers layers = braid::decoder_layers(config, output);
    braid::initialize(braid::parameters(layers), 0);
    peak_of_step(layers, 1, kSeqLen, peak);
    const double of_one = peak_of_step(layers, 1, kSeqLen, peak);
    const double rise = peak_of_step(layers, kSamples, kSeqLen, peak) - of_one;
    fmt::print("| {} | {:.0f} | {:.1f} | {:.1f}% |\n", name, added, rise, 100 * rise / added);
  }
}

// Prints the peak megabytes of a step on one sequence that the ranks share. `sizes` are the sequence's length and then
// the first sizes of a DecoderConfig, in their order. The gradients exist before the step that is measured.
void context(const braid::Group& world, Peak& peak, std::span<char*> sizes) {
  std::vector<int64_t> numbers;
  for (const char* size : sizes) numbers.push_back(std::stoll(size));
  const braid::DecoderConfig config{numbers.at(1), numbers.at(2),  numbers.at(3), numbers.at(4),
                                    numbers.at(5), /*head_dim=*/0, numbers.at(6)};
  const braid::Layers layers = braid::decoder_layers(config, braid::DecoderOutput::Loss);
  braid::parallelize(layers, world, braid::decoder_context_plan(config));
  if (world.size() > 1) braid::fully_shard(layers, world, {.reduce = braid::Reduce::Sum});
  braid::initialize(braid::parameters(layers), 0);
  const auto step = [&](int64_t length) {
    const at::Tensor tokens = at::arange(length).unsqueeze(0) % config.vocab_size;
    braid::forward(layers, {tokens}, {{braid::kTargets, tokens}}).back().backward();
  };
  step(4L * world.size());
  const double before = peak.restart();
  step(numbers[0]);
  const double measured = largest(peak.megabytes() - before, world);
  if (world.rank() == 0) fmt::print("{}\n", measured);
}

int run_part(const char* part, std::string_view heading, const std::vector<int>& rank_counts) {
  fmt::print("{}\n|---|---|---|---|\n", heading);
  int status = 0;
  for (const int ranks : rank_counts) status |= braid::launch(ranks, {"/proc/self/exe", part});
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  if (!braid::launched()) {
    int status =
        run_part("state", "| Ranks | FSDP's peak, MB | 16 × parameters ÷ ranks + 2 units | Ratio |", {2, 4, 8});
    status |= run_part("activations", "\n| Ranks | Schedule | Simulated peak | Measured, MB |", {2, 4});
    return status |
           run_part("logits", "\n| The model ends in | Added logits, MB | Rise of the peak, MB | Share |", {1});
  }
  const auto peak = std::make_shared<Peak>();
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, peak);
  const braid::Group world = braid::init();
  const std::string_view part = argc > 1 ? argv[1] : "";
  if (part == "state") {
    model_state(world, *peak);
  } else if (part == "context") {
    context(world, *peak, std::span(argv, argc).subspan(2));
  } else if (part == "logits") {
    logits(*peak);
  } else {
    activations(world, *peak);
  }
}
