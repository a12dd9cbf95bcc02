include(CMakePackageConfigHelpers)

set(tandem_header_dir ${CMAKE_INSTALL_INCLUDEDIR}/tandem)
install(FILES tandem.h DESTINATION ${tandem_header_dir})
install(DIRECTORY runtime ops autodiff graph models DESTINATION ${tandem_header_dir}
  FILES_MATCHING PATTERN "*.h"
  PATTERN internal EXCLUDE PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE PATTERN passes EXCLUDE)

install(DIRECTORY bench/study DESTINATION ${tandem_header_dir}/bench
  FILES_MATCHING PATTERN "*.h" PATTERN internal EXCLUDE)

set(tandem_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tandem)
install(EXPORT tandem_targets NAMESPACE tandem:: FILE tandem-targets.cmake
  DESTINATION ${tandem_package_dir})
configure_package_config_file(cmake/tandem-config.cmake.in tandem-config.cmake
  INSTALL_DESTINATION ${tandem_package_dir})
write_basic_package_version_file(tandem-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tandem-config.cmake
  ${PROJECT_BINARY_DIR}/tandem-config-version.cmake DESTINATION ${tandem_package_dir})
