enable_language(C)

add_library(c_api_binding OBJECT binding.cpp)
braid_use_torch(c_api_binding braid_test_pch)
target_include_directories(c_api_binding PRIVATE ${PROJECT_SOURCE_DIR}/include)

# The C compiler may be of another make than the C++ compiler, and so gets none of its options.
add_executable(c_api_rank rank.c)
set_target_properties(c_api_rank PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF UNITY_BUILD OFF
                                            COMPILE_OPTIONS "-Wall;-Wextra;-pedantic-errors")
target_link_libraries(c_api_rank PRIVATE c_api_binding braid_c_api)
