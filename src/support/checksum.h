#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace braid::detail {

/// The 64-bit XXH3 hash of `bytes`.
uint64_t hash_of(std::string_view bytes);

/// `hash_of(bytes)` in hexadecimal.
std::string checksum(std::string_view bytes);

/// The `checksum` of bytes that come in pieces.
class Checksum {
 public:
  Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum();

  void add(std::string_view bytes);
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace braid::detail
