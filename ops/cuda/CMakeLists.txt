# The kernels' source is embedded as text, for NVRTC.
file(GLOB device_files CONFIGURE_DEPENDS device/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${device_files})
set(entries "")
foreach(path IN LISTS device_files)
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT device_sources.inc CONTENT "@entries@" @ONLY)

# Apart from the library, so that the tests can link them to something other than NVIDIA's.
tandem_sources(sources .)
add_library(cuda_objects OBJECT ${sources})
tandem_warnings(cuda_objects)
target_link_libraries(cuda_objects PUBLIC tandem fmt::fmt)
target_include_directories(cuda_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(cuda_objects SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR})

tandem_library(tandem_cuda cuda $<TARGET_OBJECTS:cuda_objects>)
target_link_libraries(tandem_cuda PUBLIC tandem
  PRIVATE fmt::fmt CUDA::cudart CUDA::cublasLt CUDA::nvrtc ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
tandem_keep_build_paths(tandem_cuda)
tandem_plugin(tandem_cuda tandem_open_cuda)

if(tandem_nccl)
  target_compile_definitions(cuda_objects PUBLIC TANDEM_NCCL=1)
  target_include_directories(cuda_objects SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_link_libraries(tandem_cuda PRIVATE ${NCCL_LIBRARY})
endif()
