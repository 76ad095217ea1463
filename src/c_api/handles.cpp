#include "c_api/handles.h"

#include <mutex>
#include <unordered_map>

namespace braid::c_api {
namespace {

struct HandleTable {
  struct Entry {
    std::shared_ptr<void> object;
    std::string_view type;
  };

  std::mutex mutex;
  std::unordered_map<const void*, Entry> entries;
};

/// It is never destroyed, since a garbage collector may free handles while the process exits.
HandleTable& handle_table() {
  static auto* const table = new HandleTable;
  return *table;
}

}  // namespace

void* add_object(std::shared_ptr<void> object, std::string_view type) {
  void* const handle = object.get();
  const std::scoped_lock lock(handle_table().mutex);
  handle_table().entries[handle] = {std::move(object), type};
  return handle;
}

std::shared_ptr<void> find_object(const void* handle, std::string_view type, std::string_view name, bool remove) {
  if (handle == nullptr) throw UsageError("{} is NULL", name);
  HandleTable& table = handle_table();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(handle);
  if (found == table.entries.end()) throw UsageError("{} is no {} that braid has made, or has been freed", name, type);
  if (found->second.type != type) throw UsageError("{} is a {}, but must be a {}", name, found->second.type, type);
  std::shared_ptr<void> object = found->second.object;
  if (remove) table.entries.erase(found);
  return object;
}

at::Tensor tensor_of(const braid_tensor* tensor, std::string_view name) {
  if (tensor == nullptr) throw UsageError("{} is NULL", name);
  std::unique_lock lock(handle_table().mutex);
  const bool is_braids = handle_table().entries.contains(tensor);
  lock.unlock();
  at::Tensor found = is_braids ? *object_of<at::Tensor>(tensor, name) : *reinterpret_cast<const at::Tensor*>(tensor);
  if (!found.defined()) throw UsageError("{} is an undefined tensor", name);
  return found;
}

}  // namespace braid::c_api
