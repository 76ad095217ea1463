#pragma once

// A handle is the address of its object. A table of the objects that braid has handed out lets a function refuse a
// handle that was freed, or is of another type, without reading through it.

#include <braid/comm/group.h>

#include "c_api/status.h"

#include <memory>
#include <string_view>

namespace braid::c_api {

/// The C types of handles, for the table and for messages.
inline std::string_view type_name(const braid_tensor* /*handle*/) { return "braid_tensor"; }
inline std::string_view type_name(const braid_group* /*handle*/) { return "braid_group"; }
inline std::string_view type_name(const braid_future* /*handle*/) { return "braid_future"; }
inline std::string_view type_name(const braid_ddp* /*handle*/) { return "braid_ddp"; }

void* add_object(std::shared_ptr<void> object, std::string_view type);
/// Throws unless the parameter `name` is a live handle of `type`. With `remove`, the handle is dead afterwards.
std::shared_ptr<void> find_object(const void* handle, std::string_view type, std::string_view name, bool remove);

template <typename Handle>
void hand_out(Handle*& place, std::shared_ptr<void> object) {
  place = static_cast<Handle*>(add_object(std::move(object), type_name(place)));
}

template <typename Object, typename Handle>
std::shared_ptr<Object> object_of(const Handle* handle, std::string_view name, bool remove = false) {
  return std::static_pointer_cast<Object>(find_object(handle, type_name(handle), name, remove));
}

template <typename Handle>
void free_handle(const Handle* handle, std::string_view name) {
  if (handle != nullptr) object_of<void>(handle, name, /*remove=*/true);
}

inline Group group_of(const braid_group* group) { return *object_of<Group>(group, "group"); }

/// The tensor that the parameter `name` points to, which is braid's or the caller's own.
at::Tensor tensor_of(const braid_tensor* tensor, std::string_view name);

}  // namespace braid::c_api
