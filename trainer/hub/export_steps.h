#pragma once

// The steps that the export of a model and the export of adapters share. A `dtype` is float32, bfloat16 or float16.

#include "hub/weights.h"

namespace braid::train {

void write_notices(const Model& model);

/// Returns `values` in `dtype`. Throws a UsageError that names the tensor unless they are finite in it.
at::Tensor for_export(const at::Tensor& values, const std::string& name, const std::string& dtype);

/// The files that a model was read from, given those of its weights.
std::vector<std::filesystem::path> source_files(const Model& model, std::vector<std::filesystem::path> files);

/// Writes a Hugging Face folder with the parameters `names`, which `read` takes from `files`.
void write_model(const Model& model, const std::vector<std::string>& names, const WeightReader& read,
                 const std::vector<std::filesystem::path>& files, const std::filesystem::path& destination,
                 const std::string& dtype);

}  // namespace braid::train
