# The wheel's native parts, made from a build of Tandem. scikit-build-core adds the Python files.
cmake_minimum_required(VERSION 3.22)
project(tandem_wheel LANGUAGES CXX)

set(TANDEM_BUILD "" CACHE PATH "A folder in which bench is built; by default it is built now")
if(NOT TANDEM_BUILD)
  set(TANDEM_BUILD ${PROJECT_BINARY_DIR}/tandem)
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR}/.. -B ${TANDEM_BUILD} -G ${CMAKE_GENERATOR}
      -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}" -DTANDEM_TESTS=OFF -DTANDEM_CUDA=OFF -DTANDEM_MPI=OFF)
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND ${CMAKE_COMMAND} --build ${TANDEM_BUILD} --target bench)
endif()
load_cache(${TANDEM_BUILD} READ_WITH_PREFIX built_ DLPACK_INCLUDE_DIR fmt_DIR)
file(READ ${TANDEM_BUILD}/share/tandem/dependency_dir dependency_dir)

find_package(fmt REQUIRED PATHS ${built_fmt_DIR} NO_DEFAULT_PATH)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
add_compile_options(-O1)  # Only the hash of the weights has a loop that counts.
set_property(SOURCE binding/weights.cpp PROPERTY COMPILE_OPTIONS -O3)

function(tandem_extension name)
  list(TRANSFORM ARGN PREPEND binding/)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_compile_definitions(${name} PRIVATE TANDEM_VERSION="${SKBUILD_PROJECT_VERSION}")
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  target_include_directories(${name} PRIVATE ${TANDEM_BUILD}/include)
  target_include_directories(${name} SYSTEM PRIVATE ${built_DLPACK_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE ${TANDEM_BUILD}/lib/libtandem.so fmt::fmt)
  set(extensions "${extensions} \"$<TARGET_FILE:${name}>\"" PARENT_SCOPE)
endfunction()

tandem_extension(_core core.cpp host.cpp ops.cpp program.cpp weights.cpp)
if(EXISTS ${TANDEM_BUILD}/lib/libtandem_onnx.so)
  tandem_extension(_onnx onnx.cpp)
  target_link_libraries(_onnx PRIVATE ${TANDEM_BUILD}/lib/libtandem_onnx.so)
endif()

install(CODE "
  execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND \"${Python_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/packaging/bundle.py\"
      --package \"\${CMAKE_INSTALL_PREFIX}/tandem\" --program \"${TANDEM_BUILD}/bin/bench\"
      --from \"${TANDEM_BUILD}/lib\" \"${dependency_dir}\" --extensions ${extensions})")
install(DIRECTORY ../bench/peers DESTINATION tandem/_native/share/tandem
  PATTERN __pycache__ EXCLUDE PATTERN targets.py EXCLUDE PATTERN by_hand EXCLUDE
  PATTERN "*.cpp" EXCLUDE PATTERN "*.h" EXCLUDE)
install(DIRECTORY ${TANDEM_BUILD}/licenses DESTINATION ${SKBUILD_METADATA_DIR})
file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE*)
install(FILES ${nanobind_licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
