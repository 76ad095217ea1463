braid_library(ops SOURCES activation.cpp adamw.cpp allocator.cpp aten_kernels.cpp attention.cpp cpu_attention.cpp
                          convolution.cpp cpu_convolution.cpp cpu_kernels.cpp cpu_product.cpp cross_entropy.cpp
                          dispatch.cpp embedding.cpp kernels.cpp linear.cpp linear_cross_entropy.cpp norm.cpp plain.cpp
                          recording.cpp rope.cpp rope_table.cpp segments.cpp sequence_split.cpp
                          aten_experts.cpp cpu_experts.cpp experts.cpp grouped_linear.cpp plain_experts.cpp gpu/experts.cpp
                          gpu/attention.cpp gpu/checks.cpp gpu/rows.cpp gpu/weights.cpp
              DEPENDS braid_autograd braid_comm braid_gpu PRIVATE braid_comm braid_kernels)
