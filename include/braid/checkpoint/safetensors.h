#pragma once

/// \file
/// Reads and writes tensors by name, without a model and without other ranks: to convert, inspect or average weights.

#include <braid/error.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace braid {

class TensorStore;

namespace detail {
struct Manifest;
TensorStore open_excerpt(std::filesystem::path folder, Manifest excerpt);
const Manifest& manifest_of(const TensorStore& store);
}  // namespace detail

/// Writes `tensors` to a safetensors file, and flushes the file to the disk. The tensors may be on any device and have
/// any strides. Hugging Face's loaders expect `metadata` to be `{{"format", "pt"}}`.
void write_safetensors(const std::filesystem::path& file, const std::map<std::string, at::Tensor>& tensors,
                       const std::map<std::string, std::string>& metadata = {});

/// The dtype and the whole shape of a tensor in a `TensorStore`.
struct StoredTensor {
  at::ScalarType dtype = at::ScalarType::Undefined;  ///< The dtype in the file.
  std::vector<int64_t> shape;  ///< The shape of the whole tensor, over all files that hold a part of it.

  /// False if the tensor that was saved was undefined, as a moment is before an optimiser's first step.
  bool defined() const { return dtype != at::ScalarType::Undefined; }
};

/// The tensors in a checkpoint or in a Hugging Face folder. A tensor may be spread over several files, and the store
/// reads only the parts that are asked for. A box is the block of a tensor that begins at `offsets` and has `sizes`.
/// Each call throws a UsageError for a name that the store lacks, or for a box that is not inside its tensor.
class TensorStore {
 public:
  /// Opens a checkpoint by its manifest. In any other folder, the store takes model.safetensors, or the files of
  /// model.safetensors.index.json, or else all safetensors files. Throws a DamagedCheckpoint for a damaged manifest,
  /// and a UsageError for a folder without weights or with two sets of them.
  explicit TensorStore(std::filesystem::path folder);
  /// Takes over the other store's open files.
  TensorStore(TensorStore&& other) noexcept;
  /// Closes this store's files, and takes over the other store's.
  TensorStore& operator=(TensorStore&& other) noexcept;
  ~TensorStore();

  /// The folder that the constructor was given.
  const std::filesystem::path& folder() const;
  /// The dtype and shape of every tensor in the store, by name. The call reads no tensor's data.
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

  /// The files that hold the tensors, with the manifest or the index that lists them.
  std::vector<std::filesystem::path> files() const;

  /// Verifies and returns a whole tensor. Do not write to the result: it may be a view of a read-only file.
  at::Tensor whole(const std::string& name);

  /// Throws a DamagedCheckpoint unless a box of a tensor matches the checksums in the checkpoint's manifest. Other
  /// folders have no checksums, and always pass.
  void verify(const std::string& name, at::IntArrayRef offsets, at::IntArrayRef sizes);

  /// Copies the box that begins at `offsets` into `box`, converting its dtype. The call does not `verify`.
  void read(const std::string& name, at::IntArrayRef offsets, const at::Tensor& box);

 private:
  friend TensorStore detail::open_excerpt(std::filesystem::path folder, detail::Manifest excerpt);
  friend const detail::Manifest& detail::manifest_of(const TensorStore& store);

  class Files;
  explicit TensorStore(std::unique_ptr<Files> files);

  std::unique_ptr<Files> files_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace braid
