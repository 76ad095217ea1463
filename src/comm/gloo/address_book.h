#pragma once

// Gloo connects a group eagerly, each member to every other, and each member reads a record of every other from the
// store, which has an entry for each member. The store's traffic then grows with the cube of the group's size. A large
// group therefore connects lazily, each pair at its first message, and looks the addresses up in a book of its own.

#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <string>
#include <vector>

namespace braid::detail {

/// A store in this process, which Gloo writes this rank's addresses to, and reads those of the other members from.
class AddressBook : public c10d::HashStore {
 public:
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    own_[key] = nlohmann::json::binary(value);
    HashStore::set(key, value);
  }

  /// This rank's entries, for the other members' `add_members`.
  std::string own_entries() const {
    const std::vector<uint8_t> bytes = nlohmann::json::to_msgpack(own_);
    return {bytes.begin(), bytes.end()};
  }

  void add_members(const std::vector<std::string>& entries) {
    for (const std::string& text : entries) {
      const nlohmann::json member = nlohmann::json::from_msgpack(text);
      for (const auto& entry : member.items()) HashStore::set(entry.key(), entry.value().get_binary());
    }
  }

 private:
  nlohmann::json own_ = nlohmann::json::object();
};

}  // namespace braid::detail
