#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/comm/control.h>

#include "checkpoint/excerpts.h"
#include "checkpoint/save.h"
#include "support/json.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <set>
#include <unordered_map>

namespace braid {

namespace detail {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Wish, name, is_box, offsets, sizes)
}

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

/// One rank's view of a folder. Rank 0 has the whole store, and knows which tensors some rank wishes for.
struct OpenFolder {
  std::optional<TensorStore> store;
  std::set<std::string> wished;
};

/// Collective.
OpenFolder open_on_all_ranks(const std::map<std::string, State::Entry>& entries, const std::filesystem::path& folder,
                             const Group& world) {
  std::vector<detail::Wish> own;
  for (const auto& [name, entry] : entries) {
    own.push_back(entry.like ? detail::Wish{name, true, entry.like->offsets().vec(), entry.like->local().sizes().vec()}
                             : detail::Wish{name});
  }
  const std::vector<std::string> listings = gather_text(world, nlohmann::json(own).dump());
  OpenFolder opened;
  std::vector<std::string> excerpts;
  run_on_rank_zero(world, [&] {
    const detail::Manifest& whole = detail::manifest_of(opened.store.emplace(folder));
    // Plain safetensors files have no manifest, and each rank opens them for itself.
    std::optional<detail::Excerpts> of_whole;
    if (world.size() > 1 && !whole.files.empty()) of_whole.emplace(whole);
    std::unordered_map<std::string_view, std::string> by_listing;  // Replicas have the same wishes.
    for (const std::string& listing : listings) {
      const auto [excerpt, is_new] = by_listing.try_emplace(listing);
      if (is_new) {
        const auto wishes = nlohmann::json::parse(listing).get<std::vector<detail::Wish>>();
        for (const detail::Wish& wish : wishes) opened.wished.insert(wish.name);
        if (of_whole) excerpt->second = of_whole->of(wishes).to_json();
      }
      excerpts.push_back(excerpt->second);
    }
  });
  const std::string excerpt = scatter_text(world, excerpts);
  run_on_all_ranks(world, [&] {
    if (opened.store) return;
    opened.store = excerpt.empty() ? TensorStore(folder)
                                   : detail::open_excerpt(folder, detail::Manifest::from_json(excerpt, "an excerpt"));
  });
  return opened;
}

void check_all_read(const OpenFolder& opened) {
  for (const auto& [name, tensor] : opened.store->tensors()) {
    if (opened.wished.contains(name)) continue;
    throw UsageError("the checkpoint '{}' holds '{}', which no rank's state has; add it, or set allow_unread",
                     opened.store->folder().string(), name);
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
  std::map<std::string, State::Entry> entries = state.entries();
  OpenFolder opened = open_on_all_ranks(entries, folder, world);
  std::optional<TensorStore>& store = opened.store;
  run_on_all_ranks(world, [&] {
    std::erase_if(entries,
                  [&](const auto& one) { return one.second.optional && !store->tensors().contains(one.first); });
    for (const auto& [name, entry] : entries) check_entry(name, entry, *store);
  });
  if (!options.allow_unread) run_on_rank_zero(world, [&] { check_all_read(opened); });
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
