cmake_minimum_required(VERSION 3.22)
project(tandem VERSION 2.0.0 LANGUAGES CXX)

# Not an option, which would also change the default of a project that includes this one.
if(NOT DEFINED BUILD_SHARED_LIBS)
  set(BUILD_SHARED_LIBS ON)
endif()
option(TANDEM_ONEDNN "Use oneDNN 3 where it is the better kernel" ON)
option(TANDEM_CUDA "Build tandem::cuda if the CUDA toolkit and cuDNN are found" ON)
option(TANDEM_ONNX "Build tandem::onnx if ONNX and protobuf are found" ON)
option(TANDEM_MPI "Build tandem::mpi if MPI is found" ON)
option(TANDEM_BENCH "Build the bench program" ${PROJECT_IS_TOP_LEVEL})
option(TANDEM_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TANDEM_UNITY "Compile most folders' sources in a few large units" ON)
option(TANDEM_WERROR "Treat compiler warnings as errors" OFF)
option(TANDEM_SANITIZE "Check the libraries with AddressSanitizer and UBSan" OFF)
option(TANDEM_FUZZ "With Clang and TANDEM_SANITIZE, build the libFuzzer targets" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

tandem_sources(core_sources runtime ops autodiff graph)
# These run when a graph is compiled, and not when it is called.
set(compiler_folders ops/nests ops/cpu/codegen graph/passes graph/transforms)
set(compiler_files graph/lower.cpp graph/in_place.cpp graph/print.cpp graph/traced_call.cpp
  graph/verify.cpp graph/control/body_tracer.cpp graph/control/control_ops.cpp
  graph/control/gradients.cpp)
foreach(file IN LISTS compiler_files)
  list(REMOVE_ITEM core_sources ${PROJECT_SOURCE_DIR}/${file})
endforeach()
foreach(folder IN LISTS compiler_folders ITEMS ops/algebra ops/cuda)
  list(FILTER core_sources EXCLUDE REGEX "/${folder}/")
endforeach()
if(NOT TANDEM_ONEDNN)
  list(FILTER core_sources EXCLUDE REGEX "/ops/cpu/onednn/")
endif()
tandem_library(tandem tandem ${core_sources})
tandem_add_unit(tandem models/nn models/parallel models/detection)
foreach(folder IN LISTS compiler_folders ITEMS ops/algebra models/zoo)
  tandem_add_unit(tandem -Os ${folder})
endforeach()
tandem_add_unit(tandem -Os ${compiler_files})
tandem_add_unit(tandem -Os models/io models/train)
tandem_precompile(tandem PRIVATE <algorithm> <array> <atomic> <cmath> <functional> <map> <memory>
  <mutex> <numeric> <optional> <set> <span> <string> <unordered_map> <vector> <fmt/format.h>)
# Without optimisation, GCC 12 cannot compile Eigen's prefetches after a precompiled header.
set_property(SOURCE ops/cpu/algebra/decompositions.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(tandem PRIVATE OpenMP::OpenMP_CXX fmt::fmt hwy::hwy ${CMAKE_DL_LIBS}
  $<BUILD_INTERFACE:Eigen3::Eigen> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  $<$<BOOL:${TANDEM_ONEDNN}>:DNNL::dnnl>)
target_include_directories(tandem SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR} ${XBYAK_INCLUDE_DIR})
target_compile_definitions(tandem PRIVATE TANDEM_ONEDNN=$<BOOL:${TANDEM_ONEDNN}>
  TANDEM_VERSION="${PROJECT_VERSION}" TANDEM_SOVERSION="${PROJECT_VERSION_MAJOR}"
  "HWY_DISABLED_TARGETS=(~(${tandem_vector_targets}))")
# No fused multiply-add unless written as one, so that fusion changes no rounding. Integers wrap.
# Nothing reads errno or the floating-point exception flags, and ignoring them lets loops vectorise.
target_compile_options(tandem PRIVATE -ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math)

# Its workers and fork handlers outlive a dlclose.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(tandem PRIVATE LINKER:-z,nodelete)
endif()

# It looks for the optional libraries beside itself.
set_target_properties(tandem PROPERTIES BUILD_RPATH "$ORIGIN")
if(TANDEM_CUDA)
  add_subdirectory(ops/cuda)
endif()

tandem_library(tandem_data data)
tandem_add_unit(tandem_data models/data)
tandem_add_unit(tandem_data -O1 models/recipes)
tandem_add_unit(tandem_data -O1 models/language)
target_link_libraries(tandem_data PUBLIC tandem PRIVATE fmt::fmt JPEG::JPEG PNG::PNG ZLIB::ZLIB
  pugixml::pugixml ${PCRE2_LIBRARY} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(tandem_data SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR})

if(TANDEM_ONNX)
  tandem_library(tandem_onnx onnx)
  foreach(folder IN ITEMS onnx onnx/proto onnx/operators onnx/operators/dynamic onnx/operators/images
      onnx/operators/quantized onnx/translations)
    tandem_add_unit(tandem_onnx -O1 models/${folder})
  endforeach()
  target_link_libraries(tandem_onnx PUBLIC tandem
    PRIVATE fmt::fmt ${tandem_onnx_schemas} ${tandem_onnx_proto} protobuf::libprotobuf)
  tandem_plugin(tandem_onnx tandem_onnx_entry)
endif()

if(TANDEM_MPI)
  tandem_library(tandem_mpi mpi models/mpi/world.cpp)
  target_link_libraries(tandem_mpi PUBLIC tandem PRIVATE fmt::fmt MPI::MPI_CXX)
  tandem_keep_build_paths(tandem_mpi)
  tandem_plugin(tandem_mpi tandem_open_mpi)
endif()

tandem_library(tandem_study study)
tandem_add_unit(tandem_study bench/study)
target_link_libraries(tandem_study PUBLIC tandem
  PRIVATE fmt::fmt hwy::hwy $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_compile_definitions(tandem_study PRIVATE TANDEM_VERSION="${PROJECT_VERSION}"
  TANDEM_HIGHWAY_VERSION="${hwy_VERSION}" TANDEM_EIGEN_VERSION="${Eigen3_VERSION}"
  TANDEM_ONEDNN_VERSION="${dnnl_VERSION}"
  "HWY_DISABLED_TARGETS=(~(${tandem_vector_targets}))")

if(TANDEM_BENCH)
  add_subdirectory(bench)
endif()
if(TANDEM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/licences.cmake)
include(cmake/install.cmake)
