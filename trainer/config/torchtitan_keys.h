#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace braid::train {

/// The versions of torchtitan whose job files braid reads, oldest first.
enum class TorchtitanVersion : uint8_t { May2024, V01, V02 };

/// What becomes of one of torchtitan's keys, or of all that begin with a name that ends in a dot.
struct TorchtitanKey {
  enum class Fate : uint8_t {
    Renamed,    ///< The key is braid's key `ours`.
    Alias,      ///< The key is the earlier name of torchtitan's key `ours`.
    Derived,    ///< Some of braid's keys follow from it.
    Only,       ///< The key would change the result, so a value that `ours` does not list is refused.
    Dropped,    ///< The key changes no result, but a value outside `ours` asks for something that braid lacks.
    NoBearing,  ///< No value of it asks for anything that braid lacks.
  };

  /// The first and the last version that have a key.
  struct Versions {
    TorchtitanVersion first = TorchtitanVersion::May2024;
    TorchtitanVersion last = TorchtitanVersion::V02;

    bool contains(TorchtitanVersion version) const { return first <= version && version <= last; }
  };

  std::string_view key;
  Versions versions;
  Fate fate;
  std::string_view ours = {};
};

std::span<const TorchtitanKey> torchtitan_keys();

/// Null for a key that torchtitan lacks, or that has the same name and meaning in braid.
const TorchtitanKey* torchtitan_key(std::string_view key);

}  // namespace braid::train
