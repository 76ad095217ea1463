#include "run/utilisation.h"

#include "plan/parts.h"

#include <cmath>
#include <regex>

namespace braid::train {
namespace {

/// The TFLOP/s of dense products on NVIDIA's data sheets. Those in float32 use no tensor cores, as LibTorch's do not.
struct Peak {
  const char* pattern;
  double bfloat16;
  double float32;
};

// The first row that matches a GPU's name applies.
constexpr std::array kPeaks{Peak{"H[12]00 NVL", 835, 60}, Peak{"H100 PCIe", 756, 51}, Peak{"H100|G?H200", 989, 67},
                            Peak{"GB200", 2500, 80},      Peak{"B200", 2250, 75},     Peak{"A100", 312, 19.5},
                            Peak{"L40S", 362, 91.6},      Peak{"L4", 121, 30.3},      Peak{"A40", 149.7, 37.4}};

std::optional<double> peak_tflops(const std::string& gpu, const std::string& dtype) {
  const auto has_words = [&](const char* pattern) {
    return std::regex_search(gpu, std::regex(fmt::format(R"(\b({})\b)", pattern)));
  };
  const auto* const peak = std::ranges::find_if(kPeaks, has_words, &Peak::pattern);
  // A MIG instance has the name of its whole GPU.
  if (peak == kPeaks.end() || has_words("MIG")) return std::nullopt;
  return dtype == "bfloat16" ? peak->bfloat16 : peak->float32;
}

}  // namespace

double flops_per_token(const Job& job) {
  Config config = job.config;
  if (job.corpus.record.packed || config.data.document_mask)
    config.training.seq_len = std::llround(job.corpus.counts.attended);
  const std::vector<PartCost> costs = layer_costs(job.model, config);
  double flops = 0;
  for (size_t kind = 0; kind < costs.size(); ++kind) {
    const auto layers = static_cast<double>(job.model.layer_kinds[kind].layers.size());
    flops += layers * ((2 * costs[kind].product_flops) + costs[kind].weight_flops + (3 * costs[kind].attention_flops));
  }
  return flops;
}

std::optional<double> peak_flops(const Config& config) {
  const std::vector<std::string>& gpus = config.gpus.names;
  if (config.metrics.peak_tflops > 0)
    return 1e12 * config.metrics.peak_tflops * static_cast<double>(gpus.empty() ? config.ranks() : std::ssize(gpus));
  if (gpus.empty()) return std::nullopt;
  double sum = 0;
  for (const std::string& name : std::set(gpus.begin(), gpus.end())) {
    const std::optional<double> peak = peak_tflops(name, config.dtype());
    if (!peak) return std::nullopt;
    sum += 1e12 * *peak * static_cast<double>(std::ranges::count(gpus, name));
  }
  return sum;
}

}  // namespace braid::train
