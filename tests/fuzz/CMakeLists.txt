add_library(formats OBJECT formats.cpp)
target_link_libraries(formats PUBLIC bench_objects PRIVATE ZLIB::ZLIB)
target_compile_definitions(formats PRIVATE TANDEM_ONNX=$<BOOL:${TANDEM_ONNX}>
  TANDEM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(formats PRIVATE -O0)
tandem_warnings(formats)
set(readers formats bench_objects $<$<BOOL:${TANDEM_ONNX}>:tandem_onnx>)

tandem_test(damaged damaged_files_test.cpp)
target_link_libraries(damaged_tests PRIVATE ${readers})

# Compiled in every build, so that it is linted and cannot go stale.
add_library(fuzz_entry OBJECT fuzz.cpp)
target_link_libraries(fuzz_entry PUBLIC tandem)
tandem_warnings(fuzz_entry)
if(TANDEM_FUZZ)
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE fuzz_entry ${readers})
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
