find_package(doctest REQUIRED)
include(doctest)

add_library(test_checks STATIC support/checks.cpp)
target_link_libraries(test_checks PUBLIC tandem doctest::doctest)
target_compile_definitions(test_checks PUBLIC TANDEM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Tests spend their time in the library, so they are built for a quick compile.
target_compile_options(test_checks PUBLIC -O0)
tandem_warnings(test_checks)
tandem_precompile(test_checks PRIVATE <tandem/tests/support/checks.h>)

function(tandem_test_flags target)
  tandem_warnings(${target})
  tandem_precompile(${target} REUSE_FROM test_checks)
  # In place of a program's -fPIE, which the precompiled header does not suit.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()

# Sources that several programs link.
function(tandem_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC test_checks)
  tandem_test_flags(${name})
endfunction()

tandem_test_objects(test_main support/main.cpp)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
file(GLOB table_sources CONFIGURE_DEPENDS ops/*_cases.cpp ops/op_table_test.cpp
  ops/quantized_test.cpp ops/attention_kernels_test.cpp ops/integer_kernels_test.cpp
  ops/algebra_test.cpp)
tandem_test_objects(op_table ${table_sources})
tandem_test_objects(pitfalls pitfalls_test.cpp)

function(tandem_test name)
  add_executable(${name}_tests ${ARGN})
  target_link_libraries(${name}_tests PRIVATE test_main)
  tandem_test_flags(${name}_tests)
  doctest_discover_tests(${name}_tests TEST_PREFIX "${name}: ")
endfunction()

# MPIEXEC is empty in a build without MPI.
function(tandem_use_mpiexec target)
  target_compile_definitions(${target} PRIVATE
    MPIEXEC="$<$<BOOL:${TANDEM_MPI}>:${MPIEXEC_EXECUTABLE}>")
endfunction()

foreach(layer IN ITEMS runtime ops autodiff graph models)
  tandem_sources(sources ${layer})
  list(REMOVE_ITEM sources ${table_sources})
  tandem_test(${layer} ${sources})
endforeach()
target_link_libraries(models_tests PRIVATE tandem_data JPEG::JPEG PNG::PNG ZLIB::ZLIB
  nlohmann_json::nlohmann_json)
target_include_directories(runtime_tests SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(runtime_tests PRIVATE OpenMP::OpenMP_CXX)
# The header was precompiled without OpenMP.
set_target_properties(runtime_tests PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_link_libraries(ops_tests PRIVATE op_table)
# Narrower vectors give every kernel other panels and remainders.
foreach(width IN ITEMS avx2 baseline)
  add_test(NAME "ops on ${width} vectors"
    COMMAND ops_tests --source-file=*kernels_test.cpp,*accuracy_test.cpp,*quantized_test.cpp)
  set_tests_properties("ops on ${width} vectors" PROPERTIES ENVIRONMENT TANDEM_MAX_VECTORS=${width})
endforeach()

tandem_test(project layers_test.cpp)
target_link_libraries(project_tests PRIVATE pitfalls)
add_test(NAME "cmake: a library that is too old is named"
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/versions_test.cmake)
set_tests_properties("cmake: a library that is too old is named" PROPERTIES
  PASS_REGULAR_EXPRESSION "cuDNN 9.7 was found, but 9.8 [^\n]*\n9.7: OFF\n9.10: ON")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  tandem_test(malloc no_malloc_test.cpp)
endif()

if(TANDEM_ONNX)
  tandem_sources(sources onnx)
  tandem_test(onnx ${sources})
  target_link_libraries(onnx_tests PRIVATE tandem_onnx ${tandem_onnx_schemas} ${tandem_onnx_proto}
    protobuf::libprotobuf)
endif()

if(TANDEM_MPI)
  add_executable(mpi_tests mpi/ranks_test.cpp)
  target_link_libraries(mpi_tests PRIVATE test_main)
  tandem_warnings(mpi_tests)
  tandem_use_plugins(mpi_tests)
  foreach(ranks IN ITEMS 2 3)
    add_test(NAME "mpi: ${ranks} ranks" COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:mpi_tests>)
    set_tests_properties("mpi: ${ranks} ranks" PROPERTIES TIMEOUT 120)
  endforeach()

  add_executable(early_end mpi/early_end.cpp)
  target_link_libraries(early_end PRIVATE test_checks)
  tandem_use_plugins(early_end)
  add_test(NAME "mpi: a rank ends early" COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:early_end>)
  set_tests_properties("mpi: a rank ends early" PROPERTIES TIMEOUT 60
    PASS_REGULAR_EXPRESSION "1 of 2 ranks have ended")
endif()

# It reads a clock, so it is no test.
add_executable(stress stress/stress.cpp)
target_link_libraries(stress PRIVATE tandem)
target_compile_options(stress PRIVATE -O1)
tandem_warnings(stress)

# A program written against each release, which is never edited.
foreach(release IN ITEMS 1.0 2.0)
  string(MAKE_C_IDENTIFIER release_${release}_program program)
  add_executable(${program} compatibility/${release}/program.cpp)
  target_link_libraries(${program} PRIVATE tandem_data tandem_study $<TARGET_NAME_IF_EXISTS:tandem_onnx>)
  target_compile_definitions(${program} PRIVATE HAS_ONNX=$<BOOL:${TANDEM_ONNX}>)
  target_compile_options(${program} PRIVATE -O0)
  add_test(NAME "compatibility: a program of release ${release}"
    COMMAND ${program} ${CMAKE_CURRENT_SOURCE_DIR}/compatibility/${release})
endforeach()

if(TANDEM_BENCH)
  tandem_sources(sources bench)
  tandem_test(bench ${sources})
  target_link_libraries(bench_tests PRIVATE tandem_study tandem_data PNG::PNG nlohmann_json::nlohmann_json)
  target_compile_definitions(bench_tests PRIVATE BENCH_PROGRAM="$<TARGET_FILE:bench>"
    TANDEM_ONNX=$<BOOL:${TANDEM_ONNX}>)
  tandem_use_mpiexec(bench_tests)
  add_dependencies(bench_tests bench)
  add_subdirectory(fuzz)
endif()

if(TANDEM_CUDA)
  add_subdirectory(cuda)
endif()
