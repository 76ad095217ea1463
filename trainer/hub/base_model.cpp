#include "hub/base_model.h"

#include "hub/export_steps.h"
#include "hub/locate.h"
#include "support/durable.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

/// The folder of a checkpoint's run, or else the folder into which the checkpoint has been copied.
std::filesystem::path home_of(const std::filesystem::path& checkpoint) {
  const std::filesystem::path parent = canonical(checkpoint).parent_path();
  return parent.filename() == kCheckpointsFolder ? parent.parent_path() : parent;
}

}  // namespace

BaseModel::BaseModel(const Model& adapted)
    : decoder_(adapted.decoder), seed_(adapted.saved_adapters.value().base.seed) {
  const BaseRecord& record = adapted.saved_adapters->base;
  decoder_.vocab_size = adapted.stored_vocabulary;
  decoder_.padding_token.reset();
  if (record.checksum.empty()) return;

  const std::filesystem::path home = home_of(adapted.folder);
  const std::filesystem::path link = home / kBaseModelFolder;
  const std::filesystem::path beside = (home / record.folder_from_run).lexically_normal();
  std::error_code absent;
  std::vector<std::filesystem::path> places;
  if (exists(symlink_status(link, absent))) places.push_back(link);
  places.emplace_back(record.folder);
  if (beside != places.back() && exists(beside, absent)) places.push_back(beside);

  std::vector<std::string> reasons;
  for (const std::filesystem::path& place : places) {
    if (!reasons.emplace_back(try_place(place, record)).empty()) continue;
    is_kept_by_run_ = place == link && !is_symlink(link);
    return;
  }
  try {
    if (!record.name.empty() &&
        reasons.emplace_back(try_place(fetch_model({.name = record.name, .revision = record.commit}), record)).empty())
      return;
  } catch (const UsageError& error) {
    reasons.emplace_back(error.what());
  }
  throw UsageError(
      "'{}' holds only LoRA adapters, and their base model cannot be found: {}. Name the folder that has that model "
      "now, with: ln -sfn FOLDER '{}'",
      adapted.folder.string(), fmt::join(reasons, "; "), link.string());
}

std::string BaseModel::try_place(const std::filesystem::path& place, const BaseRecord& record) {
  if (std::error_code absent; !exists(place, absent)) return fmt::format("'{}' does not exist", place.string());
  try {
    Model model = open_model(place);
    if (model.saved_adapters) return fmt::format("'{}' holds only adapters too", place.string());
    StoredWeights weights(model);
    if (weights.checksum() != record.checksum)
      return fmt::format("'{}' has other weights than the run was trained on", place.string());
    stored_ = std::move(model);
    weights_.emplace(std::move(weights));
    return "";
  } catch (const UsageError& error) {
    return error.what();
  }
}

std::vector<std::filesystem::path> BaseModel::files() const {
  return weights_ ? weights_->files() : std::vector<std::filesystem::path>();
}

at::Tensor BaseModel::read(const std::string& name, const Box& box) {
  if (weights_) return weights_->read_for_vocabulary(decoder_.vocab_size, name, box);
  if (last_drawn_.first == name) return box_of(last_drawn_.second, box);
  for (const Layer& layer : decoder_layers(decoder_)) {
    if (!name.starts_with(layer.name() + ".")) continue;
    if (is_router_bias(name)) return box_of(router_biases({layer}).at(name), box);
    const Parameter parameter = *std::ranges::find(layer.parameters(), name, &Parameter::name);
    parameter.initialize(seed_);
    last_drawn_ = {name, parameter.tensor().detach()};
    return box_of(last_drawn_.second, box);
  }
  throw Error("the model has no parameter '{}'", name);
}

BaseRecord record_of_base(const Model& model, const std::string& checksum, const Config& config) {
  if (model.folder.empty()) return {.seed = config.job.seed};
  const std::filesystem::path folder = weakly_canonical(absolute(model.folder));
  return {.checksum = checksum,
          .folder = folder,
          .folder_from_run = folder.lexically_relative(weakly_canonical(absolute(config.job.output))),
          .name = config.hub.model.name,
          .commit = config.hub.model.commit};
}

void keep_base_model(const Model& model, const std::string& checksum, const std::filesystem::path& run) {
  if (!model.folder_is_checkpoint) return;
  const std::filesystem::path folder = run / kBaseModelFolder;
  if (std::error_code absent; !exists(symlink_status(folder, absent))) {
    const std::filesystem::path partial = run / fmt::format(".{}.partial", kBaseModelFolder);
    remove_all(partial);
    const Model stored = open_model(model.folder);
    StoredWeights weights(stored);
    write_model(stored, weights.names(), std::bind_front(&StoredWeights::read, &weights), weights.files(), partial,
                "float32");
    detail::rename_durably(partial, folder);
  }
  if (StoredWeights(open_model(folder)).checksum() == checksum) return;
  throw UsageError("'{}' is another model than model.path, and the run keeps its base model there; move it away",
                   folder.string());
}

}  // namespace braid::train
