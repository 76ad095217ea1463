#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/comm/control.h>

#include "checkpoint/save.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <set>

namespace braid {
namespace {

struct WantedBox {
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;
};

WantedBox wanted_box(const State::Entry& entry, const StoredTensor& saved) {
  if (entry.like) return {entry.like->offsets().vec(), entry.like->local().sizes().vec()};
  return {std::vector<int64_t>(saved.shape.size()), saved.shape};
}

void check_entry(const std::string& name, const State::Entry& entry, const TensorStore& store) {
  const auto found = store.tensors().find(name);
  if (found == store.tensors().end() || (!found->second.defined() && !entry.set && entry.get().defined())) {
    throw UsageError("the checkpoint '{}' lacks '{}'; load into the state that was saved{}", store.folder().string(),
                     name,
                     name.find(".rank") == std::string::npos
                         ? ""
                         : ", or leave per_rank values out on another number of ranks, with LoadOptions::allow_unread");
  }
  if (!found->second.defined() || (entry.set && !entry.like)) return;
  const at::Tensor own = entry.get();
  const std::vector<int64_t> shape = entry.like      ? entry.like->shape().vec()
                                     : own.defined() ? own.sizes().vec()
                                                     : std::vector<int64_t>{0};
  const at::ScalarType dtype = found->second.dtype;
  if (own.defined() && own.scalar_type() != dtype && !(own.is_floating_point() && at::isFloatingType(dtype))) {
    throw UsageError("'{}' is {} in the checkpoint '{}', but {} here; only floating-point types are converted", name,
                     c10::toString(dtype), store.folder().string(), c10::toString(own.scalar_type()));
  }
  if (shape == found->second.shape) return;
  throw UsageError("'{}' has shape {} in the checkpoint '{}', but {} here; load into the model that was saved", name,
                   found->second.shape, store.folder().string(), shape);
}

void check_all_read(const TensorStore& store, const std::vector<std::string>& listings) {
  std::set<std::string_view> claimed;
  for (std::string_view rest : listings) {
    for (size_t end = rest.find('\0'); end != std::string_view::npos; end = rest.find('\0')) {
      claimed.insert(rest.substr(0, end));
      rest.remove_prefix(end + 1);
    }
  }
  for (const auto& [name, tensor] : store.tensors()) {
    if (claimed.contains(name)) continue;
    throw UsageError("the checkpoint '{}' holds '{}', which no rank's state has; add it, or set allow_unread",
                     store.folder().string(), name);
  }
}

void read_entry(const std::string& name, const State::Entry& entry, TensorStore& store) {
  const StoredTensor& saved = store.tensors().at(name);
  const WantedBox box = wanted_box(entry, saved);
  const auto read_into = [&](const at::Tensor& tensor) {
    if (tensor.defined() && tensor.numel() > 0) store.read(name, box.offsets, tensor);
  };
  if (entry.set) {
    at::Tensor fresh;
    if (saved.defined())
      fresh = at::empty(box.sizes, entry.like ? entry.like->local().options() : at::TensorOptions(saved.dtype));
    read_into(fresh);
    entry.set(std::move(fresh));
  } else if (entry.like && entry.get().is_same(entry.like->local())) {
    entry.like->fill(read_into);
  } else {
    read_into(entry.get());
  }
}

}  // namespace

void save_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world) {
  detail::Share::assign(state, world, /*copy=*/false)
      .write(folder.has_filename() ? folder : folder.parent_path(), world);
}

bool is_checkpoint(const std::filesystem::path& folder) {
  std::error_code absent;
  return exists(folder / detail::kManifestFile, absent);
}

std::map<std::string, std::string> read_annotations(const std::filesystem::path& folder) {
  return detail::Manifest::read(folder).annotations;
}

void load_checkpoint(const State& state, const std::filesystem::path& folder, const Group& world,
                     const LoadOptions& options) {
  std::optional<TensorStore> store;
  std::map<std::string, State::Entry> entries = state.entries();
  std::string names;
  run_on_all_ranks(world, [&] {
    store.emplace(folder);
    std::erase_if(entries,
                  [&](const auto& one) { return one.second.optional && !store->tensors().contains(one.first); });
    for (const auto& [name, entry] : entries) {
      check_entry(name, entry, *store);
      names += name + '\0';
    }
  });
  if (!options.allow_unread) {
    const std::vector<std::string> listings = gather_text(world, names);
    run_on_rank_zero(world, [&] { check_all_read(*store, listings); });
  }

  run_on_all_ranks(world, [&] {
    for (const auto& [name, entry] : entries) {
      const StoredTensor& saved = store->tensors().at(name);
      const WantedBox box = wanted_box(entry, saved);
      if (saved.defined() && c10::multiply_integers(box.sizes) > 0) store->verify(name, box.offsets, box.sizes);
    }
  });
  run_on_all_ranks(world, [&] {
    for (const auto& [name, entry] : entries) read_entry(name, entry, *store);
  });
}

}  // namespace braid
