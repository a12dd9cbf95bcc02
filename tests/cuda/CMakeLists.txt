# The op table, the pitfalls and the device tests run with the GPU as the default device: once on the
# stand-in, and once on NVIDIA's libraries, which is skipped where there is no GPU.
add_library(device_tests OBJECT main.cpp device_test.cpp fusion_device_test.cpp)
target_link_libraries(device_tests PUBLIC test_checks)
tandem_warnings(device_tests)
set(on_device device_tests op_table pitfalls)

tandem_sources(sources stand_in)
add_library(stand_in OBJECT ${sources})
tandem_warnings(stand_in)
target_link_libraries(stand_in PUBLIC cuda_objects ${CMAKE_DL_LIBS})
target_compile_definitions(stand_in PRIVATE STAND_IN_COMPILER="${CMAKE_CXX_COMPILER}"
  STAND_IN_CACHE="${CMAKE_CURRENT_BINARY_DIR}/kernels"
  STAND_IN_BUILTINS="${CMAKE_CURRENT_SOURCE_DIR}/stand_in/device_builtins.cuh")

add_executable(stand_in_tests stand_in_test.cpp cache_test.cpp)
tandem_warnings(stand_in_tests)
target_link_libraries(stand_in_tests PRIVATE ${on_device} stand_in cuda_objects)
foreach(files IN ITEMS ops/ pitfalls cuda/)
  add_test(NAME "cuda stand-in: ${files}" COMMAND stand_in_tests --source-file=*tests/${files}*)
endforeach()

add_executable(gpu_tests)
target_link_libraries(gpu_tests PRIVATE ${on_device})
add_dependencies(gpu_tests tandem_cuda)
add_test(NAME "cuda on a GPU" COMMAND gpu_tests)
set_tests_properties("cuda on a GPU" PROPERTIES SKIP_RETURN_CODE 77
  ENVIRONMENT TANDEM_CUDA_CACHE=${CMAKE_CURRENT_BINARY_DIR}/cubins)

if(TANDEM_BENCH)
  add_executable(stand_in_bench ${PROJECT_SOURCE_DIR}/bench/main.cpp)
  target_link_libraries(stand_in_bench PRIVATE bench_objects stand_in cuda_objects)
  if(TANDEM_MPI)
    target_link_libraries(stand_in_bench PRIVATE tandem_mpi)
  endif()

  tandem_test(toolkit toolkit_test.cpp)
  target_link_libraries(toolkit_tests PRIVATE tandem_cuda CUDA::cudart fmt::fmt
    nlohmann_json::nlohmann_json)
  target_include_directories(toolkit_tests SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_compile_definitions(toolkit_tests PRIVATE BENCH_PROGRAM="$<TARGET_FILE:bench>"
    STAND_IN_BENCH="$<TARGET_FILE:stand_in_bench>" STAND_IN_TESTS="$<TARGET_FILE:stand_in_tests>")
  tandem_use_mpiexec(toolkit_tests)
  target_compile_definitions(toolkit_tests PRIVATE $<TARGET_PROPERTY:cuda_objects,COMPILE_DEFINITIONS>)
  add_dependencies(toolkit_tests bench stand_in_bench stand_in_tests)
endif()
