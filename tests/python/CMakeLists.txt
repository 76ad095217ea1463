set(BRAID_PYTHON "" CACHE FILEPATH "A Python with pytest, torch and transformers, for the tests of the braid program")
if(NOT BRAID_PYTHON)
  message(STATUS "The tests in tests/python are left out: set BRAID_PYTHON, or use ./run test")
  return()
endif()

option(BRAID_TEST_MODELS "Also run the tests that download pretrained models" OFF)

# CTest starts the costliest tests first, so that no long one is left to run alone at the end.
set(longest bench checkpoints clusters failures families gpu_check hub_transfers install launchers real_models stopping train)

# Two tests run at once, so an OpenMP thread that spins while it waits takes a core from the other test.
set(environment BRAID_BIN_DIR=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} OMP_WAIT_POLICY=passive)

file(GLOB files CONFIGURE_DEPENDS test_*.py)
if(NOT BRAID_TEST_MODELS)
  list(FILTER files EXCLUDE REGEX real_models)
endif()
foreach(file IN LISTS files)
  get_filename_component(name ${file} NAME_WE)
  string(REGEX REPLACE "^test_" "" subject ${name})
  set(name python.${subject})
  add_test(NAME ${name} COMMAND ${BRAID_PYTHON} -m pytest --quiet -p no:cacheprovider
                                --junitxml=${reports}/${name}.xml ${file})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${timeout} ENVIRONMENT "${environment}")
  if(subject IN_LIST longest)
    set_tests_properties(${name} PROPERTIES COST 1000)
  endif()
endforeach()

braid_nvcc_command(command launch.o 80 90 100)
list(JOIN command "\n" command)
file(WRITE ${PROJECT_BINARY_DIR}/tests/nvcc-command.txt "${command}\n")
