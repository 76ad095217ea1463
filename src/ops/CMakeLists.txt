braid_library(ops SOURCES allocator.cpp dispatch.cpp fused_attention.cpp fused_linear.cpp fused_rows.cpp ops.cpp plain.cpp
                          recording.cpp rope_table.cpp
              DEPENDS braid_autograd PRIVATE braid_kernels)
