#include "gpu/check.h"

#include <braid/error.h>

#include "gpu/driver.h"
#include "support/place.h"
#include "torch_internals/modes.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/ranges.h>

#include <future>
#include <set>

namespace braid::gpu {
namespace {

constexpr const char* kSwitch = "BRAID_GPU_KERNELS";

thread_local const Check* running_check = nullptr;

bool is_switched_off() {
  const std::string value = detail::variable(kSwitch);
  if (value.empty() || value == "1" || value == "0") return value == "0";
  throw UsageError("{} is '{}'; set it to 0 to use only LibTorch's public operators on GPUs, or to 1", kSwitch, value);
}

/// Waits for the device. Throws if a kernel has spoiled it.
void probe(at::Device device) { at::zeros({1}, device).cpu(); }

std::string first_line(std::string_view text) { return std::string(text.substr(0, text.find('\n'))); }

void warn_once(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (!said.insert(text).second) return;
  TORCH_WARN(text);
}

}  // namespace

bool Check::is_running() const { return running_check == this; }

bool Check::passes(at::Device device) {
  if (is_running()) return true;
  const Verdict& verdict = verdicts_.at(device.index());
  if (!verdict.is_known && !problem(device).empty() && running_check == nullptr)
    warn_once(fmt::format("{}: {}", device.str(), verdict.problem));
  return verdict.problem.empty();
}

std::string Check::problem(at::Device device) {
  Verdict& verdict = verdicts_.at(device.index());
  const std::scoped_lock lock(verdict.mutex);
  if (!verdict.is_known) {
    // A new thread has none of the caller's modes: no autocast, tracer or tape, and no backward in progress.
    verdict.problem = std::async(std::launch::async, &Check::find_problem, this, device).get();
    verdict.is_known = true;
  }
  return verdict.problem;
}

std::string Check::find_problem(at::Device device) {
  if (is_switched_off()) return fmt::format("the GPU runs only LibTorch's public operators, since {} is 0", kSwitch);
  if (author_ == Author::Braid && !why_no_kernels().empty())
    return "the GPU runs LibTorch's operators in place of braid's faster kernels, since " + why_no_kernels();

  running_check = this;
  // The engine's thread for this GPU may be the one that waits for the verdict.
  detail::run_backward_on_this_thread();
  const c10::DeviceGuard on_device(device);
  probe(device);
  std::string failure;
  try {
    trial_(device);
    return "";
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    failure = first_line(error.what());
  }
  try {
    probe(device);
  } catch (const std::exception&) {
    throw Error("{} has crashed {} in its check: {}. Set {}=0 to use only LibTorch's public operators", name_,
                device.str(), failure, kSwitch);
  }
  return fmt::format("{} has failed its check, so slower operators replace it: {}", name_, failure);
}

void expect_close(std::string_view what, const at::Tensor& found, const at::Tensor& expected, double tolerance) {
  const at::Tensor values = found.detach().cpu().to(at::kDouble);
  const auto error = (values - expected.detach()).abs().max().item<double>();
  const auto largest = expected.detach().abs().max().item<double>();
  if (error <= tolerance * largest) return;
  throw Error("{} of shape {} in {} is off by {:.2g}, where the plain form's values reach {:.2g}", what,
              found.sizes().vec(), c10::toString(found.scalar_type()), error, largest);
}

at::Tensor trial_values(at::IntArrayRef shape, uint64_t seed) {
  return at::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed), at::kFloat).to(at::kBFloat16).to(at::kFloat);
}

}  // namespace braid::gpu
