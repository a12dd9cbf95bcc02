include(CMakePackageConfigHelpers)

set(tandem_header_dir ${CMAKE_INSTALL_INCLUDEDIR}/tandem)
install(FILES tandem.h DESTINATION ${tandem_header_dir})
install(DIRECTORY runtime ops autodiff graph models DESTINATION ${tandem_header_dir}
  FILES_MATCHING PATTERN "*.h"
  PATTERN internal EXCLUDE PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE PATTERN nests EXCLUDE
  PATTERN passes EXCLUDE
  PATTERN mpi EXCLUDE PATTERN operators EXCLUDE PATTERN proto EXCLUDE PATTERN translations EXCLUDE)

install(DIRECTORY bench/study DESTINATION ${tandem_header_dir}/bench
  FILES_MATCHING PATTERN "*.h" PATTERN internal EXCLUDE)

set(tandem_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tandem)
install(EXPORT tandem_targets NAMESPACE tandem:: FILE tandem-targets.cmake
  DESTINATION ${tandem_package_dir})
configure_package_config_file(cmake/tandem-config.cmake.in tandem-config.cmake
  INSTALL_DESTINATION ${tandem_package_dir})
# Source that builds with one release builds with every later one, and so must its find_package.
write_basic_package_version_file(tandem-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tandem-config.cmake
  ${PROJECT_BINARY_DIR}/tandem-config-version.cmake DESTINATION ${tandem_package_dir})

set(pc_libs "")
if(tandem_dependency_dir AND BUILD_SHARED_LIBS)
  # MPI and NVIDIA's libraries must suit the machine, so they are not copied.
  set(self_contained tandem tandem_data tandem_study)
  if(TANDEM_ONNX)
    list(APPEND self_contained tandem_onnx)
  endif()
  list(TRANSFORM self_contained REPLACE ".+" "$<TARGET_FILE:\\0>")
  configure_file(cmake/copy_dependencies.cmake.in copy_dependencies.cmake.in @ONLY)
  file(GENERATE OUTPUT copy_dependencies.cmake INPUT ${PROJECT_BINARY_DIR}/copy_dependencies.cmake.in)
  install(SCRIPT ${PROJECT_BINARY_DIR}/copy_dependencies.cmake)
  set(pc_libs "-L\${libdir}/tandem -Wl,-rpath,\${libdir}/tandem")
elseif(tandem_dependency_dir)
  set(pc_libs "-L${tandem_dependency_dir} -Wl,-rpath,${tandem_dependency_dir}")
endif()

# tandem_pkg_config(NAME DESCRIPTION REQUIRES LIBRARIES that a static build needs)
function(tandem_pkg_config name description requires)
  string(REPLACE "-" "_" library ${name})
  if(NOT BUILD_SHARED_LIBS)
    list(JOIN ARGN " " static_libs)
  endif()
  file(RELATIVE_PATH to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  configure_file(cmake/tandem.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

if(TANDEM_ONEDNN)
  set(onednn_libs -ldnnl)
endif()
tandem_pkg_config(tandem "A small tensor runtime, eager and traced" ""
  -lfmt -lhwy ${onednn_libs} ${OpenMP_CXX_FLAGS} -ldl)
tandem_pkg_config(tandem-data "Pictures, datasets and language models" tandem
  -ljpeg -lpng -lz -lpugixml -lpcre2-8)
tandem_pkg_config(tandem-study "The timing harness" tandem)
if(TANDEM_ONNX AND BUILD_SHARED_LIBS)
  tandem_pkg_config(tandem-onnx "ONNX files" tandem)
endif()

if(PROJECT_IS_TOP_LEVEL)
  install(FILES README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
  install(DIRECTORY docs examples ${tandem_licence_dir} DESTINATION ${CMAKE_INSTALL_DOCDIR})
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_FILE_NAME tandem-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
