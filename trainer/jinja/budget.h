#pragma once

// Bounds the time and memory of a rendering. Whatever loops calls `spend`, and whatever grows uses `Counted`.

#include <braid/error.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace braid::jinja {

/// The error of a rendering that has reached a limit on its steps, memory or output.
class LimitError : public UsageError {
 public:
  using UsageError::UsageError;
};

/// While a budget exists, `spend` and `Counted` on its thread throw a LimitError once it is used up.
class Budget {
 public:
  /// A step is one operation of a template, or the reading or writing of `kBytesPerStep` bytes.
  Budget(int64_t steps, int64_t bytes);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

inline constexpr size_t kBytesPerStep = 16;

void spend(size_t steps = 1);
inline void spend_on_bytes(size_t bytes) { spend(1 + (bytes / kBytesPerStep)); }

void take_memory(size_t bytes);
void return_memory(size_t bytes) noexcept;

/// An allocator that draws on the budget.
template <typename T>
struct Counted {
  using value_type = T;

  Counted() = default;
  template <typename Other>
  Counted(const Counted<Other>&) noexcept {}  // NOLINT(google-explicit-constructor): containers convert allocators

  T* allocate(size_t count) {
    take_memory(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* memory, size_t count) noexcept {
    return_memory(count * sizeof(T));
    std::allocator<T>().deallocate(memory, count);
  }
  bool operator==(const Counted&) const = default;
};

template <typename T>
using Vector = std::vector<T, Counted<T>>;

template <typename T, typename... Args>
std::shared_ptr<T> make_counted(Args&&... args) {
  return std::allocate_shared<T>(Counted<T>(), std::forward<Args>(args)...);
}

}  // namespace braid::jinja
