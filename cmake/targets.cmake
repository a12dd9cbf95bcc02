# Headers sit beside their sources, and are included as tandem/<layer>/..., as when installed.
set(tandem_layers runtime ops autodiff graph models bench)
set(tandem_include_dir ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${tandem_include_dir}/tandem)
foreach(entry IN LISTS tandem_layers ITEMS tandem.h tests)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${tandem_include_dir}/tandem/${entry} SYMBOLIC)
endforeach()

# Sets `result` to every source file under the folders that follow.
function(tandem_sources result)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

function(tandem_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<BOOL:${TANDEM_WERROR}>:-Werror>
    # GCC 12 raises this falsely inside std::string's operator+.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
endfunction()

# A library that users link as tandem::<export_name>.
function(tandem_library target export_name)
  add_library(${target} ${ARGN})
  add_library(tandem::${export_name} ALIAS ${target})
  tandem_warnings(${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${tandem_include_dir}>)
  if(tandem_dependency_dir)
    target_link_options(${target} PUBLIC
      "-L${tandem_dependency_dir}" "-Wl,-rpath,${tandem_dependency_dir}")
  endif()
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${export_name}
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
    INSTALL_RPATH "$ORIGIN")
  # Calls within the library then skip the dynamic linker's tables, and can be inlined.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
  endif()
  install(TARGETS ${target} EXPORT tandem_targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()
