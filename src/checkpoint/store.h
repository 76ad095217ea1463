#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

#include <filesystem>
#include <map>
#include <string>

namespace braid::detail {

/// The tensors in a folder of safetensors files, each of which may lie in boxes in several files. A file is opened when
/// it is first needed, and only what is asked for is read.
class TensorStore {
 public:
  /// Takes a checkpoint by its manifest. Any other folder is its model.safetensors, the files of its index, or all of
  /// its safetensors files. Throws a DamagedCheckpoint, or a UsageError for a folder that is not a checkpoint, as it
  /// does for one that has a model.safetensors beside the complete files of an index.
  explicit TensorStore(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  const std::map<std::string, Manifest::Tensor>& tensors() const { return manifest_.tensors; }
  /// The files that hold the tensors, with the manifest or the index that lists them.
  std::vector<std::filesystem::path> files() const;

  /// Throws a DamagedCheckpoint unless that box of a tensor, and the files that it lies in, are as they were saved.
  void verify(const std::string& name, at::IntArrayRef offsets, at::IntArrayRef sizes);
  /// Fills `box`, which begins at `offsets`.
  void read(const std::string& name, at::IntArrayRef offsets, const at::Tensor& box);
  /// All of a tensor, verified. It is read-only: if it is in one piece, it is a view of the file.
  at::Tensor whole(const std::string& name);

 private:
  void describe_plain_file(const std::filesystem::path& path);
  void check_tiled(const std::string& name, const Manifest::Tensor& tensor) const;
  at::Tensor stored_box(const std::string& name, const Manifest::Box& box);

  std::filesystem::path folder_;
  std::filesystem::path list_;  // The manifest or the index, if there is one.
  Manifest manifest_;
  std::map<std::string, Safetensors> opened_;
};

}  // namespace braid::detail
