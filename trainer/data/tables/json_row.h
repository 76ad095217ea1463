#pragma once

#include <arrow/type_fwd.h>

#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

/// Which columns of a table are read, and how one of its rows is written as a JSON object.
class RowLayout {
 public:
  RowLayout(const std::vector<std::string>& columns, const std::vector<std::string>& wanted);

  /// The indices of the wanted columns, in ascending order.
  const std::vector<int>& indices() const { return indices_; }

  /// Makes `json` the object of a row. `append_value(i)` appends to `json` the value of the column `indices()[i]`.
  template <typename AppendValue>
  void write(std::string& json, const AppendValue& append_value) const {
    json = "{";
    for (size_t i = 0; i < keys_.size(); ++i) {
      json += keys_[i];
      append_value(i);
    }
    json += end_;
  }

 private:
  std::vector<int> indices_;
  std::vector<std::string> keys_;
  std::string end_;  // The names of the first few other columns, each with the value 0, and the closing brace.
};

void append_json_string(std::string_view text, std::string& json);

/// Appends an element of `array`, which has passed `Validate`. That leaves offsets and indices unchecked, so this
/// throws a BadRecord for one that is out of bounds. A struct's null fields are left out: they are other records'
/// fields.
void append_json(const arrow::Array& array, int64_t index, std::string& json);

}  // namespace braid::data
