braid_library(
  comm
  SOURCES arguments.cpp c10d/calls.cpp c10d/packed.cpp connection.cpp control.cpp counter.cpp dispatch.cpp future.cpp
          gpu_timeline.cpp gpus.cpp group.cpp header.cpp init.cpp introduction.cpp join.cpp meeting.cpp mesh.cpp
          rendezvous.cpp session.cpp static_graph.cpp types.cpp uneven.cpp
          gloo/agreement.cpp gloo/backend.cpp gloo/lane.cpp gloo/transport.cpp gloo/two_levels.cpp
          nccl/communicators.cpp nccl/environment.cpp nccl/transport.cpp nccl/watchdog.cpp shm/fold.cpp shm/plan.cpp
          shm/queue.cpp shm/segment.cpp shm/transport.cpp
  DEPENDS braid_gpu braid_monitor)

# LibTorch's ProcessGroupGloo.hpp includes five of Gloo's headers, which most installations lack.
if(NOT EXISTS ${LibTorch_INCLUDE_DIR}/gloo/context.h)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT include/gloo/${header}.h CONTENT "#include \"comm/gloo/declarations.h\"\n")
  endforeach()
  target_include_directories(braid_comm PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
endif()

# The one source that knows of CUDA, or the one that stands in for it. Either is an object file of its own.
set_source_files_properties(nccl/backend.cpp nccl/absent.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(BRAID_CUDA)
  target_sources(braid_comm PRIVATE nccl/backend.cpp)
  set_source_files_properties(nccl/backend.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_DEFINITIONS USE_C10D_NCCL)
  target_link_libraries(braid_comm PRIVATE LibTorch::cuda)
else()
  target_sources(braid_comm PRIVATE nccl/absent.cpp)
endif()
