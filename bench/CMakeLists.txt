find_package(CLI11 2 REQUIRED)
find_package(benchmark REQUIRED)

# Apart from `main`, so that tests can call the commands.
add_library(bench_objects OBJECT)
tandem_add_unit(bench_objects workloads micro)
tandem_add_unit(bench_objects -O1 commands suites report support)
tandem_add_unit(bench_objects -O0 cli)
tandem_warnings(bench_objects)
tandem_sanitize(bench_objects)
target_link_libraries(bench_objects PUBLIC tandem_study tandem_data fmt::fmt CLI11::CLI11
  nlohmann_json::nlohmann_json benchmark::benchmark)
target_compile_definitions(bench_objects PRIVATE TANDEM_VERSION="${PROJECT_VERSION}"
  TANDEM_PYTHON="${PROJECT_SOURCE_DIR}/.deps/peers/bin/python" TANDEM_MPIEXEC="${MPIEXEC_EXECUTABLE}")

add_executable(bench main.cpp)
tandem_warnings(bench)
target_link_libraries(bench PRIVATE bench_objects)
tandem_use_plugins(bench)
set_target_properties(bench PROPERTIES TANDEM_INSTALLED ON
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};$ORIGIN/../${CMAKE_INSTALL_LIBDIR}/tandem")
if(NOT BUILD_SHARED_LIBS)
  tandem_keep_build_paths(bench)
endif()
install(TARGETS bench)

add_executable(check_study EXCLUDE_FROM_ALL checks/check_study.cpp)
tandem_warnings(check_study)
target_link_libraries(check_study PRIVATE tandem_study fmt::fmt)

# What `./run bench` builds on a machine with NVIDIA's driver.
add_custom_target(bench_for_gpus)
add_dependencies(bench_for_gpus bench)
if(TANDEM_CUDA)
  add_dependencies(bench_for_gpus tandem_cuda)
endif()

# `bench compare` looks for the peers' programs beside its own folder, built or installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/tandem)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/peers ${PROJECT_BINARY_DIR}/share/tandem/peers SYMBOLIC)
file(WRITE ${PROJECT_BINARY_DIR}/share/tandem/dependency_dir "${tandem_dependency_dir}")
install(FILES ${PROJECT_BINARY_DIR}/share/tandem/dependency_dir DESTINATION share/tandem)
install(DIRECTORY peers DESTINATION share/tandem PATTERN __pycache__ EXCLUDE
  PATTERN targets.py EXCLUDE PATTERN add_cost.cpp EXCLUDE)
