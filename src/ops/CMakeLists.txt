braid_library(ops SOURCES activation.cpp adamw.cpp allocator.cpp aten_kernels.cpp attention.cpp cpu_attention.cpp
                          cpu_kernels.cpp cpu_product.cpp cross_entropy.cpp dispatch.cpp embedding.cpp kernels.cpp
                          linear.cpp linear_cross_entropy.cpp norm.cpp plain.cpp recording.cpp rope.cpp rope_table.cpp
              DEPENDS braid_autograd PRIVATE braid_kernels)
