# Highway compiles each of these sources once for each target, by having it include itself. GCC keeps a tile's sums in
# registers only at -O3.
braid_library(kernels NO_TORCH SOURCES cpu/attention.cpp cpu/processor.cpp cpu/product.cpp cpu/rows.cpp
                                       cpu/winograd.cpp
              PRIVATE hwy::hwy)
set_target_properties(braid_kernels PROPERTIES UNITY_BUILD OFF)
target_compile_options(braid_kernels PRIVATE -O3)
# GCC 12 does not see that the last slice of a row is shorter than a vector.
target_compile_options(braid_kernels PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-Wno-array-bounds;-Wno-stringop-overread>")
