#include <braid/comm/join.h>

#include "c_api/handles.h"
#include "monitor/monitor.h"

namespace braid::c_api {
namespace {

InitOptions init_options(const braid_init_options* given) {
  InitOptions options;
  if (given == nullptr) return options;
  constexpr std::array kBackends{Backend::Auto, Backend::Shm, Backend::Gloo, Backend::Nccl};
  options.backend = from_enum(kBackends, given->backend, "options->backend", "braid_backend");
  if (given->timeout_seconds != 0) options.timeout = std::chrono::duration<double>(given->timeout_seconds);
  options.threads = given->threads;
  if (given->use_cuda != 0) options.device = at::kCUDA;
  if (given->network_interface != nullptr) options.interface = given->network_interface;
  return options;
}

void hand_out_world(braid_group*& place, const Group& world) {
  // No destructor runs for a handle that the program has not freed.
  detail::Monitor::mark_all_done_at_exit();
  hand_out(place, std::make_shared<Group>(world));
}

}  // namespace

extern "C" {

braid_status braid_init(const braid_init_options* options, braid_group** world) {
  return guarded(__func__, [&] {
    braid_group*& place = cleared(world, "world");
    hand_out_world(place, init(init_options(options)));
  });
}

braid_status braid_init_from_broadcast(braid_broadcast_function broadcast, void* context, int rank, int size,
                                       const braid_init_options* options, braid_group** world) {
  return guarded(__func__, [&] {
    braid_group*& place = cleared(world, "world");
    if (broadcast == nullptr) throw UsageError("broadcast is NULL");
    const auto checked = [&](void* data, size_t bytes, int root) {
      const int status = broadcast(data, bytes, root, context);
      if (status != 0) throw Error("the broadcast from rank {} returned {} on rank {}", root, status, rank);
    };
    hand_out_world(place, init_from_broadcast(checked, rank, size, init_options(options)));
  });
}

braid_status braid_group_rank(const braid_group* group, int* rank) {
  return guarded(__func__, [&] { required(rank, "rank") = group_of(group).rank(); });
}

braid_status braid_group_size(const braid_group* group, int* size) {
  return guarded(__func__, [&] { required(size, "size") = group_of(group).size(); });
}

braid_status braid_group_gpu(const braid_group* group, int* index) {
  return guarded(__func__, [&] {
    const at::Device device = group_of(group).device();
    required(index, "index") = device.is_cpu() ? -1 : device.index();
  });
}

braid_status braid_group_split(const braid_group* group, int color, const char* name, braid_group** part) {
  return guarded(__func__, [&] {
    braid_group*& place = cleared(part, "part");
    hand_out(place, std::make_shared<Group>(group_of(group).split(color, &required(name, "name"))));
  });
}

braid_status braid_group_free(braid_group* group) {
  return guarded(__func__, [&] { free_handle(group, "group"); });
}

}  // extern "C"

}  // namespace braid::c_api
