braid_test(support NO_TORCH SOURCES support_test.cpp console_test.cpp json_test.cpp openmp_note_test.cpp
           DEPENDS braid_support)
