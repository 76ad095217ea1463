#include "hub/export.h"

#include <braid/checkpoint/safetensors.h>

#include "hub/end_tokens.h"
#include "hub/export_folder.h"
#include "hub/weights.h"
#include "support/console.h"

#include <ATen/ATen.h>

namespace braid::train {
namespace {

/// Writes tensors to numbered files as they come, so that no more than one file's are in memory.
class ShardedFiles {
 public:
  explicit ShardedFiles(ExportFolder& folder) : folder_(folder) {}

  void add(const std::string& name, const at::Tensor& tensor) {
    constexpr size_t kFileBytes = size_t{2} << 30;
    if (waiting_bytes_ + tensor.nbytes() > kFileBytes) flush();
    waiting_[name] = tensor;
    waiting_bytes_ += tensor.nbytes();
    total_bytes_ += tensor.nbytes();
  }

  /// Gives the files the names that transformers looks for.
  void finish() {
    flush();
    if (files_.size() == 1) return folder_.publish(files_[0].path, "model.safetensors");
    nlohmann::json index = {{"metadata", {{"total_size", total_bytes_}}}};
    for (size_t i = 0; i < files_.size(); ++i) {
      const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files_.size());
      folder_.publish(files_[i].path, file);
      for (const std::string& name : files_[i].tensors) index["weight_map"][name] = file;
    }
    folder_.write("model.safetensors.index.json", index.dump(2));
  }

 private:
  struct File {
    std::filesystem::path path;
    std::vector<std::string> tensors;
  };

  void flush() {
    if (waiting_.empty()) return;
    files_.push_back({folder_.create(fmt::format(".model-{}.partial", files_.size() + 1)), {}});
    write_safetensors(files_.back().path, waiting_, {{"format", "pt"}});
    for (const auto& [name, tensor] : std::exchange(waiting_, {})) files_.back().tensors.push_back(name);
    waiting_bytes_ = 0;
  }

  ExportFolder& folder_;
  NamedTensors waiting_;
  size_t waiting_bytes_ = 0;
  size_t total_bytes_ = 0;
  std::vector<File> files_;
};

void write_weights(const Model& model, StoredWeights& weights, at::ScalarType dtype, ExportFolder& folder) {
  ShardedFiles files(folder);
  HubTensorAssembler assembler;
  for (const std::string& name : weights.names()) {
    const at::Tensor parameter = weights.read(name).to(dtype);
    if (!parameter.isfinite().all().item<bool>()) {
      throw UsageError("'{}' has values that are not finite in {}; {}", name, c10::toString(dtype),
                       dtype == at::kHalf ? "export in float32 or bfloat16" : "check the source's weights");
    }
    const HubTensor place = model.hub_tensor(name);
    if (const auto stored = assembler.add(place, parameter)) files.add(place.name, *stored);
  }
  files.finish();
}

/// The files that the model was read from.
std::vector<std::filesystem::path> source_files(const Model& model, const StoredWeights& weights) {
  std::vector<std::filesystem::path> files = weights.files();
  for (const char* name : {"config.json", kGenerationFile}) files.push_back(model.folder / name);
  for (const auto& [name, bytes] : model.tokenizer) files.push_back(model.folder / name);
  std::erase_if(files, [](const std::filesystem::path& file) { return !exists(file); });
  return files;
}

}  // namespace

void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype) {
  ExportFolder::check_is_free(destination);
  Model model = open_model(source);
  if (model.folder_is_checkpoint) name_end_token(model);
  StoredWeights weights(model);
  for (const std::string& line : model.notices) detail::write_notice(line);
  for (const std::string& line : tokenizer_notices(model.tokenizer)) detail::write_notice(line);

  ExportFolder folder(destination, source_files(model, weights));
  write_weights(model, weights,
                dtype == "float32"   ? at::kFloat
                : dtype == "float16" ? at::kHalf
                                     : at::kBFloat16,
                folder);
  nlohmann::json settings = model.settings;
  for (const auto& [name, bytes] : for_transformers(model.tokenizer, &settings)) folder.write(name, bytes);
  if (settings[kGenerationSettings].is_object())
    folder.write(kGenerationFile, settings[kGenerationSettings].dump(2) + "\n");
  settings.erase(kGenerationSettings);
  settings.erase("auto_map");  // It names Python files that braid has not run, and does not export.
  // Without a version, transformers takes a large tokenizer for an old one of Mistral's, and advises to change it.
  settings.emplace("transformers_version", "5.9.0");
  settings["dtype"] = settings["torch_dtype"] = dtype;
  // Last, because nothing loads a folder without it.
  folder.write("config.json", settings.dump(2) + "\n");
  folder.keep();
  detail::say("Exported {} to {}, in {}{}.\n", model.folder.string(), destination.string(), dtype,
              model.tokenizer.empty() ? ", without a tokenizer, because the source has none" : "");
}

}  // namespace braid::train
