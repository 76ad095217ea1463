#include "hub/export.h"

#include <braid/checkpoint/safetensors.h>

#include "hub/end_tokens.h"
#include "hub/export_folder.h"
#include "hub/export_steps.h"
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

void write_weights(const Model& model, const std::vector<std::string>& names, const WeightReader& read,
                   const std::string& dtype, ExportFolder& folder) {
  ShardedFiles files(folder);
  HubTensorAssembler assembler;
  for (const std::string& name : names) {
    for (const Box& box : boxes_by_expert(name, model.experts())) {
      const at::Tensor values = box.empty() ? read(name, box) : read(name, box)[0];
      const HubTensor place = model.hub_tensor(name, box.empty() ? 0 : box.front().start);
      // A rounded bias would choose other experts, and transformers too keeps it in float32.
      const at::Tensor parameter = for_export(values, name, is_router_bias(name) ? "float32" : dtype);
      if (const auto stored = assembler.add(place, parameter)) files.add(place.name, *stored);
    }
  }
  for (const auto& [name, empty] : model.hub_layout.empty_tensors(model.decoder))
    files.add(name, for_export(empty, name, dtype));
  files.finish();
}

}  // namespace

at::Tensor for_export(const at::Tensor& values, const std::string& name, const std::string& dtype) {
  at::Tensor cast = values.to(dtype == "float32" ? at::kFloat : dtype == "float16" ? at::kHalf : at::kBFloat16);
  if (cast.isfinite().all().item<bool>()) return cast;
  throw UsageError("'{}' has values that are not finite in {}; {}", name, c10::toString(cast.scalar_type()),
                   dtype == "float16" ? "export in float32 or bfloat16" : "check the source's weights");
}

std::vector<std::filesystem::path> source_files(const Model& model, std::vector<std::filesystem::path> files) {
  for (const char* name : {"config.json", kGenerationFile}) files.push_back(model.folder / name);
  for (const auto& [name, bytes] : model.tokenizer) files.push_back(model.folder / name);
  std::erase_if(files, [](const std::filesystem::path& file) { return !exists(file); });
  return files;
}

void write_notices(const Model& model) {
  for (const std::string& line : model.notices) detail::write_notice(line);
  for (const std::string& line : tokenizer_notices(model.tokenizer)) detail::write_notice(line);
}

void write_model(const Model& model, const std::vector<std::string>& names, const WeightReader& read,
                 const std::vector<std::filesystem::path>& files, const std::filesystem::path& destination,
                 const std::string& dtype) {
  ExportFolder folder(destination, source_files(model, files));
  write_weights(model, names, read, dtype, folder);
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
}

void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype) {
  ExportFolder::check_is_free(destination);
  const Model model = open_trained_model(source);
  StoredWeights weights(model);
  write_notices(model);
  write_model(model, weights.names(), std::bind_front(&StoredWeights::read, &weights), weights.files(), destination,
              dtype);
  detail::say("Exported {} to {}, in {}{}{}.\n", model.folder.string(), destination.string(), dtype,
              model.saved_adapters ? ", with its LoRA adapters merged into the weights" : "",
              model.tokenizer.empty() ? ", without a tokenizer, because the source has none" : "");
}

}  // namespace braid::train
