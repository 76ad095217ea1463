#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace braid::report {

/// A new file of TensorBoard's events. Each call throws an Error that names the file if writing fails.
class EventFile {
 public:
  /// Has TensorBoard forget what earlier files in the folder say of `first_step` and later ones.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);
  /// Adds a histogram of the whole numbers from 0 on, of which number i occurs `counts[i]` times.
  void add_histogram(int64_t step, const std::string& tag, const std::vector<int64_t>& counts);

 private:
  void write_event(int64_t step, const std::string& fields);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace braid::report
