find_package(CLI11 2 REQUIRED)
find_package(benchmark REQUIRED)

tandem_sources(bench_sources micro report suites training workloads)
file(GLOB commands CONFIGURE_DEPENDS *.cpp)
add_library(bench_objects OBJECT ${commands} ${bench_sources})
tandem_warnings(bench_objects)
target_link_libraries(bench_objects PUBLIC tandem_study tandem_data fmt::fmt CLI11::CLI11
  nlohmann_json::nlohmann_json benchmark::benchmark ${CMAKE_DL_LIBS})
target_compile_definitions(bench_objects PRIVATE TANDEM_VERSION="${PROJECT_VERSION}"
  TANDEM_PEERS_PYTHON="${PROJECT_SOURCE_DIR}/.deps/peers/bin/python")

add_executable(bench)
target_link_libraries(bench PRIVATE bench_objects)
set_target_properties(bench PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS bench)
if(TANDEM_ONNX AND BUILD_SHARED_LIBS)
  add_dependencies(bench tandem_onnx)  # Loaded when needed, as protobuf is slow to start.
elseif(TANDEM_ONNX)
  target_link_libraries(bench PRIVATE tandem_onnx)
endif()

# `bench compare` looks for the peers' programs beside its own folder, built or installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/tandem)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/peers ${PROJECT_BINARY_DIR}/share/tandem/peers SYMBOLIC)
file(WRITE ${PROJECT_BINARY_DIR}/share/tandem/dependency_dir "${tandem_dependency_dir}")
install(FILES ${PROJECT_BINARY_DIR}/share/tandem/dependency_dir DESTINATION share/tandem)
install(DIRECTORY peers DESTINATION share/tandem PATTERN __pycache__ EXCLUDE)
