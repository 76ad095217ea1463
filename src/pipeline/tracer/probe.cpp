#include "pipeline/tracer/probe.h"

#include <braid/error.h>

#include "comm/rehearsal.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <sstream>

namespace braid::detail::tracer {
namespace {

size_t bytes_spanned(const Form& form) { return spanned_bytes(form.sizes, form.strides, form.dtype); }

at::Storage unreadable_storage(const Form& form) {
  return throwing_storage(bytes_spanned(form), form.device,
                          "this tensor was made by braid's tracer, and has no elements; read them only inside "
                          "braid::opaque_call or a registered operator, or "
                          "cut the model into braid::Layers by hand");
}

// Zero is a valid index, one a valid divisor or weight, and the identity a matrix that can be inverted. Indices that
// count up all differ.
enum class Filling : uint8_t { Zeros, Ones, Identity, CountingIndices };

at::Tensor filled(const Form& form, Filling filling) {
  const auto length = static_cast<int64_t>(bytes_spanned(form) / c10::elementSize(form.dtype));
  if (filling == Filling::CountingIndices && form.dtype == at::kLong)
    return at::arange(length, form.options()).as_strided(form.sizes, form.strides);
  at::Tensor tensor =
      at::full({length}, filling == Filling::Ones ? 1 : 0, form.options()).as_strided(form.sizes, form.strides);
  if (filling == Filling::Identity && tensor.dim() >= 2) tensor.diagonal(0, -2, -1).fill_(1);
  return tensor;
}

bool shape_follows_elements(const c10::OperatorHandle& op, const c10::Stack& arguments,
                            const std::vector<bool>& known) {
  const std::string& name = op.schema().name();
  if (name == "aten::one_hot") return arguments[1].toInt() < 0;
  if (name == "aten::where") return arguments.size() == 1;
  if (name != "aten::index") return op.hasTag(at::Tag::dynamic_output_shape);
  const Tensors tensors = tensors_in(arguments);
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (!known[i] && (tensors[i].scalar_type() == at::kBool || tensors[i].scalar_type() == at::kByte)) return true;
  }
  return false;
}

bool returns_elements_to_cpp(const c10::OperatorHandle& op) {
  constexpr std::array<std::string_view, 6> kAboutForms = {
      "aten::is_same_size", "aten::result_type",       "aten::is_pinned",
      "aten::size",         "aten::_fused_sdp_choice", "aten::_has_compatible_shallow_copy_type"};
  const auto is_tensors = [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::TensorType::get()) ||
           result.type()->isSubtypeOf(*c10::ListType::ofTensors());
  };
  return std::ranges::none_of(op.schema().returns(), is_tensors) && !op.schema().returns().empty() &&
         std::ranges::find(kAboutForms, op.schema().name()) == kAboutForms.end();
}

void refuse_data_dependence(const c10::OperatorHandle& op, const c10::Stack& arguments,
                            const std::vector<bool>& known) {
  if (returns_elements_to_cpp(op)) {
    throw UsageError(
        "cannot trace data-dependent control flow: forward reads a tensor's elements with {}; use tensor operators "
        "such as torch::where, run that code in braid::opaque_call, or cut the model into braid::Layers by hand",
        op.schema().name());
  }
  if (shape_follows_elements(op, arguments, known)) {
    throw UsageError(
        "cannot trace a data-dependent shape: the size of what {} returns depends on a tensor's elements; use a mask "
        "of fixed size, run that code in braid::opaque_call, or cut the model into braid::Layers by hand",
        op.schema().name());
  }
}

// Equal for calls that have the same outcome. Empty if that may depend on elements: those of known indices or masks.
std::string describe_call(const c10::OperatorHandle& op, const c10::Stack& arguments, const std::vector<bool>& known) {
  const Tensors tensors = tensors_in(arguments);
  std::ostringstream text;
  text << op.operator_name() << dispatch_modes().excluded_.raw_repr();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (known[i] && !tensor.is_floating_point()) return "";
    text << tensor.sizes() << tensor.strides() << tensor.scalar_type() << tensor.device();
  }
  text.precision(17);
  for (const c10::IValue& argument : arguments) {
    const Tensors within = tensors_in({argument});
    if (argument.isList() && !argument.isIntList()) {
      for (const c10::IValue& item : argument.toListRef()) text << (tensors_in({item}).empty() ? '-' : '+');
    }
    if (!within.empty() || argument.isGenerator()) {
      text << ";tensors " << within.size();
    } else {
      text << ';' << (argument.isTensor() ? c10::IValue() : argument);
    }
  }
  return text.str();
}

c10::Stack call_without_drawing(const c10::OperatorHandle& op, c10::Stack stack) {
  std::vector<at::Generator> generators;
  if (op.hasTag(at::Tag::nondeterministic_seeded) || !op.schema().name().starts_with("aten::")) {
    generators.push_back(at::globalContext().defaultGenerator(at::kCPU));
    for (const c10::IValue& argument : stack) {
      if (argument.isGenerator()) generators.push_back(argument.toGenerator());
    }
  }
  Tensors states;
  for (at::Generator& generator : generators) {
    const std::scoped_lock lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  const auto put_back = c10::make_scope_exit([&] {
    for (size_t i = 0; i < states.size(); ++i) {
      const std::scoped_lock lock(generators[i].mutex());
      generators[i].set_state(states[i]);
    }
  });
  op.callBoxed(stack);
  return stack;
}

Outcome run_on(Filling filling, const c10::OperatorHandle& op, const c10::Stack& arguments,
               const std::vector<bool>& known) {
  const at::NoGradGuard no_grad;
  const Rehearsal alone;
  Tensors tensors = tensors_in(arguments);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!known[i]) tensors[i] = filled(Form::of(tensors[i]), filling);
  }
  Outcome outcome;
  outcome.returned = map_tensors(call_without_drawing(op, with_tensors(arguments, tensors)), [&](const auto& tensor) {
    Outcome::Result& result = outcome.results.emplace_back(Outcome::Result{Form::of(tensor)});
    for (size_t i = 0; i < tensors.size() && !result.same; ++i) {
      if (!tensor.is_alias_of(tensors[i])) continue;
      result.shares = i;
      result.same = tensor.is_same(tensors[i]);
    }
    return at::empty({0});
  });
  return outcome;
}

}  // namespace

at::Tensor stand_in(const Form& form) {
  at::Tensor tensor = tensor_on(unreadable_storage(form), form.options());
  set_layout(tensor, form.sizes, form.strides);
  return tensor;
}

void make_stand_in(const at::Tensor& tensor) { set_storage(tensor, unreadable_storage(Form::of(tensor))); }

Outcome Probe::run(const c10::OperatorHandle& op, const c10::Stack& arguments, const std::vector<bool>& known) {
  // An assertion has no result to learn of, and on a GPU its failure on made-up elements could not be caught.
  if (op.schema().returns().empty()) return {};
  const std::string call = describe_call(op, arguments, known);
  seen_.insert(unused_.extract(call));
  if (const auto found = seen_.find(call); found != seen_.end()) return found->second;
  refuse_data_dependence(op, arguments, known);
  std::string failure;
  for (const Filling filling : {Filling::Zeros, Filling::Ones, Filling::Identity, Filling::CountingIndices}) {
    try {
      Outcome outcome = run_on(filling, op, arguments, known);
      if (!call.empty()) seen_[call] = outcome;
      return outcome;
    } catch (const c10::Error& error) {
      if (failure.empty()) failure = error.msg();
    } catch (const UsageError& error) {
      if (failure.empty()) failure = error.what();
    }
  }
  throw UsageError("cannot trace forward: {} fails on made-up elements of these shapes: {}", op.schema().name(),
                   failure);
}

}  // namespace braid::detail::tracer
