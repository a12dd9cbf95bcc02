find_package(CLI11 2 REQUIRED)

tandem_sources(study_sources study)
add_library(tandem_study STATIC ${study_sources})
tandem_warnings(tandem_study)
target_link_libraries(tandem_study PUBLIC tandem PRIVATE fmt::fmt)

file(GLOB bench_sources CONFIGURE_DEPENDS *.cpp)
add_executable(bench ${bench_sources})
tandem_warnings(bench)
target_link_libraries(bench PRIVATE tandem_study tandem_data fmt::fmt CLI11::CLI11
  nlohmann_json::nlohmann_json)
target_compile_definitions(bench PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
set_target_properties(bench PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS bench)
