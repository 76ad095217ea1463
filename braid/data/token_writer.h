#pragma once

#include <braid/base/durable.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace braid::data {

/// Writes a .npy file of tokens as they come, and a mask beside it if some are not to be learnt. Until `finish`, both
/// have hidden names, and an older file stays whole.
class TokenWriter {
 public:
  /// The tokens get the narrowest type that holds `vocabulary` of them.
  TokenWriter(std::filesystem::path path, int64_t vocabulary);
  TokenWriter(const TokenWriter&) = delete;
  TokenWriter& operator=(const TokenWriter&) = delete;
  ~TokenWriter();

  void append(std::span<const int32_t> tokens, bool learnt = true);
  int64_t size() const { return size_; }
  void finish();

 private:
  class Array {
   public:
    Array(const std::filesystem::path& path, size_t width);
    void append(int32_t value);
    void finish(int64_t size);

   private:
    detail::DurableFile file_;
    size_t width_;
    std::string buffer_;
  };

  std::filesystem::path path_;
  std::filesystem::path partial_;
  Array tokens_;
  std::optional<Array> mask_;
  int64_t size_ = 0;
};

}  // namespace braid::data
