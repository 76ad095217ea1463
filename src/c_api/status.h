#pragma once

#include <braid/c_api.h>
#include <braid/error.h>

#include <c10/util/FunctionRef.h>

#include <array>
#include <string_view>

namespace braid::c_api {

/// Runs the body of the C function `function`, and turns any exception into a status and this thread's last error.
braid_status guarded(std::string_view function, c10::function_ref<void()> body) noexcept;

/// What the parameter `name` points to.
template <typename T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw UsageError("{} is NULL", name);
  return *pointer;
}

/// The place for a handle that a function makes. It is NULL until then.
template <typename T>
T*& cleared(T** place, std::string_view name) {
  return required(place, name) = nullptr;
}

/// The entry of `values` for the constant `value` of the C enum `type`.
template <typename T, size_t Count>
T from_enum(const std::array<T, Count>& values, int value, std::string_view name, std::string_view type) {
  if (value < 0 || value >= static_cast<int>(Count)) {
    throw UsageError("{} is {}, but must be a {}, from 0 to {}", name, value, type, Count - 1);
  }
  return values[value];
}

}  // namespace braid::c_api
