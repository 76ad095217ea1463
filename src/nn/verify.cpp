#include <braid/nn/verify.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

namespace braid {
namespace {

// A parameter of either model, and which of the two this rank has.
struct Pairing {
  std::vector<int64_t> shape;
  const Parameter* distributed = nullptr;
  const Parameter* reference = nullptr;
};

// The same names on every rank. The shape is the reference's if it has one.
std::map<std::string, Pairing> pair_by_name(const Parameters& distributed, const Parameters& reference,
                                            const Group& world) {
  std::map<std::string, Pairing> pairings;
  std::ostringstream listing;
  const auto list = [&](const Parameters& parameters, const Parameter* Pairing::* side) {
    for (const Parameter& parameter : parameters) {
      pairings[parameter.name()].*side = &parameter;
      listing << parameter.name() << '\n';
      for (const int64_t size : parameter.shape()) listing << size << ' ';
      listing << '\n';
    }
  };
  if (world.rank() == 0) list(reference, &Pairing::reference);
  list(distributed, &Pairing::distributed);

  std::map<std::string, std::vector<int64_t>> shapes;
  for (const std::string& text : world.all_gather_text(listing.str())) {
    std::istringstream lines(text);
    for (std::string name, sizes; std::getline(lines, name) && std::getline(lines, sizes);) {
      std::istringstream words(sizes);
      shapes.try_emplace(name, std::istream_iterator<int64_t>(words), std::istream_iterator<int64_t>());
    }
  }
  for (auto& [name, shape] : shapes) {
    Pairing& pairing = pairings[name];
    pairing.shape = std::move(shape);
    const Parameter* own = pairing.distributed;
    if (own != nullptr && (own->shape() != at::IntArrayRef(pairing.shape) || own->local().numel() == 0))
      pairing.distributed = nullptr;
  }
  return pairings;
}

at::Tensor gradient_or_zeros(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.local().grad();
  return (gradient.defined() ? gradient.to_dense() : at::zeros_like(parameter.local())).to(at::kCPU, at::kDouble);
}

struct Difference {
  double error = 0;
  double norm = 0;
  double elements = 0;
};

Difference difference(const Pairing& pairing, const Group& world) {
  // The last element says whether there is a reference.
  const at::Tensor flat = at::zeros({c10::multiply_integers(pairing.shape) + 1}, at::kDouble);
  const at::Tensor expected = flat.slice(0, 0, -1).view(pairing.shape);
  if (pairing.reference != nullptr) {
    expected.copy_(gradient_or_zeros(*pairing.reference));
    flat[-1] = 1;
  }
  world.broadcast(flat, 0).wait();

  const at::Tensor primaries = at::zeros({2}, at::kDouble);  // Their squared error, and their elements.
  const at::Tensor worst = at::zeros({}, at::kDouble);
  if (const Parameter* own = pairing.distributed) {
    worst.copy_((gradient_or_zeros(*own) - own->box_in(expected)).square().sum());
    if (own->is_primary(world)) primaries.copy_(at::stack({worst, at::full_like(worst, own->local().numel())}));
  }
  Future::all({world.all_reduce(primaries), world.all_reduce(worst, Reduce::Max)}).wait();
  const auto elements = static_cast<double>(expected.numel());
  const bool complete = flat[-1].is_nonzero() && primaries[1].item<double>() >= elements;
  return {complete ? at::maximum(primaries[0], worst).sqrt().item<double>() : INFINITY, expected.norm().item<double>(),
          elements};
}

}  // namespace

std::vector<GradientError> compare_gradients(const Parameters& distributed, const Parameters& reference,
                                             const Group& world) {
  const at::NoGradGuard no_grad;
  std::map<std::string, Difference> differences;
  double squares = 0;
  double elements = 0;
  for (const auto& [name, pairing] : pair_by_name(distributed, reference, world)) {
    const Difference& found = differences[name] = difference(pairing, world);
    squares += found.norm * found.norm;
    elements += found.elements;
  }

  std::vector<GradientError> errors;
  for (const auto& [name, found] : differences) {
    // A gradient that is zero but for rounding, as a bias's before a norm is, is measured against a typical one.
    constexpr double kRounding = 1e-5;
    const double typical = std::sqrt(squares * found.elements / elements);
    const double relative =
        found.error == 0 ? 0 : found.error / (found.norm < kRounding * typical ? typical : found.norm);
    errors.push_back({name, std::isnan(relative) ? INFINITY : relative});
  }
  std::ranges::stable_sort(errors, std::greater(), &GradientError::relative);
  return errors;
}

void copy_to_reference(const Parameters& distributed, const Parameters& reference, const Group& world) {
  const at::NoGradGuard no_grad;
  for (const auto& [name, pairing] : pair_by_name(distributed, reference, world)) {
    const at::Tensor whole = at::zeros(pairing.shape, at::kDouble);
    const Parameter* own = pairing.distributed;
    if (own != nullptr && own->is_primary(world)) own->box_in(whole).copy_(own->local());
    world.all_reduce(whole).wait();
    if (pairing.reference != nullptr) pairing.reference->assign(whole);
  }
}

}  // namespace braid
