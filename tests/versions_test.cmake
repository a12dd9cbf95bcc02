# Run with `cmake -P`, in a folder that it may write to. CTest checks what it prints.
cmake_minimum_required(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/../cmake/versions.cmake)

foreach(minor IN ITEMS 7 10)
  file(WRITE versions_test.h "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR ${minor}\n")
  tandem_header_version(found ${CMAKE_CURRENT_BINARY_DIR}/versions_test.h CUDNN)
  set(is_on ON)
  tandem_need(is_on cuDNN "${found}" 9.8 "it is off")
  message(NOTICE "${found}: ${is_on}")
endforeach()
