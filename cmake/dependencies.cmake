find_package(fmt 9 REQUIRED)
find_package(hwy 1.0.3 REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

if(TANDEM_ONEDNN)
  find_package(dnnl 3 CONFIG QUIET)
  if(NOT dnnl_FOUND OR NOT DNNL_CPU_THREADING_RUNTIME STREQUAL "OMP")
    message(NOTICE "Tandem: no oneDNN 3 with OpenMP threads was found, so it is built without")
    set(TANDEM_ONEDNN OFF)
  endif()
endif()

if(TANDEM_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY cudnn HINTS ${CUDNN_INCLUDE_DIR}/.. PATH_SUFFIXES lib lib64)
  if(NOT CUDAToolkit_FOUND OR NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
    message(STATUS "Tandem: no CUDA toolkit with cuDNN 9 was found, so tandem::cuda is not built")
    set(TANDEM_CUDA OFF)
  endif()
endif()

# Highway compiles its files once per instruction set, so only these are kept.
set(tandem_vector_targets "HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR")
if(hwy_VERSION VERSION_GREATER_EQUAL 1.0.5)
  string(APPEND tandem_vector_targets "|HWY_SSE2|HWY_NEON_WITHOUT_AES")
endif()

# Dependencies from another prefix may need that prefix's newer C++ runtime, so its library folder
# goes on the link and run paths of everything that links Tandem.
get_target_property(tandem_dependency_dir fmt::fmt LOCATION)
cmake_path(GET tandem_dependency_dir PARENT_PATH tandem_dependency_dir)
if(tandem_dependency_dir IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
  set(tandem_dependency_dir "")
endif()

# There is one OpenMP pool, so it must be the runtime that oneDNN was built against.
if(tandem_dependency_dir AND EXISTS ${tandem_dependency_dir}/libgomp.so)
  set(OpenMP_gomp_LIBRARY ${tandem_dependency_dir}/libgomp.so CACHE FILEPATH "OpenMP runtime")
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
