braid_library(
  comm
  SOURCES c10d_calls.cpp c10d_transport.cpp connection.cpp counter.cpp future.cpp group.cpp init.cpp mesh.cpp
          rendezvous.cpp session.cpp types.cpp gloo/backend.cpp shm/fold.cpp shm/plan.cpp shm/queue.cpp
          shm/segment.cpp shm/transport.cpp
  DEPENDS braid_base)

# LibTorch's ProcessGroupGloo.hpp includes five of Gloo's headers, which most installations lack.
if(NOT EXISTS ${LibTorch_INCLUDE_DIR}/gloo/context.h)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT include/gloo/${header}.h CONTENT "#include <braid/comm/gloo/declarations.h>\n")
  endforeach()
  target_include_directories(braid_comm PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
endif()
