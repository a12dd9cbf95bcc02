# Headers sit beside their sources, and are included as tandem/<layer>/..., as when installed.
set(tandem_layers runtime ops autodiff graph models bench)
set(tandem_include_dir ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${tandem_include_dir}/tandem)
foreach(entry IN LISTS tandem_layers ITEMS tandem.h tests)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${tandem_include_dir}/tandem/${entry} SYMBOLIC)
endforeach()

# A shared build installs copies of what it took from another prefix. A static one needs that prefix.
if(BUILD_SHARED_LIBS)
  set(tandem_installed_dependencies "$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/tandem")
else()
  set(tandem_installed_dependencies "${tandem_dependency_dir}")
endif()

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

# Programs that link the target get the sanitizers' runtime, and keep their own flags.
function(tandem_sanitize target)
  if(NOT TANDEM_SANITIZE)
    return()
  endif()
  target_compile_definitions(${target} PRIVATE TANDEM_SANITIZE=1)
  target_compile_options(${target} PRIVATE -O1 -g1 -w -fsanitize=address,undefined
    -fno-sanitize-recover=all $<$<BOOL:${TANDEM_FUZZ}>:-fsanitize=fuzzer-no-link>)
  target_link_options(${target} PUBLIC -fsanitize=address,undefined)
endfunction()

# A library that users link as tandem::<export_name>.
function(tandem_library target export_name)
  add_library(${target} ${ARGN})
  add_library(tandem::${export_name} ALIAS ${target})
  tandem_warnings(${target})
  tandem_sanitize(${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${tandem_include_dir}>)
  if(tandem_dependency_dir)
    # A run path given as an option would outlast installation, so what we install relies on CMake's.
    set(is_users "$<NOT:$<BOOL:$<TARGET_PROPERTY:TANDEM_INSTALLED>>>")
    target_link_options(${target} PUBLIC
      "$<BUILD_INTERFACE:-L${tandem_dependency_dir}>"
      "$<BUILD_INTERFACE:$<${is_users}:-Wl,-rpath,${tandem_dependency_dir}>>"
      "$<INSTALL_INTERFACE:-L${tandem_installed_dependencies}>"
      "$<INSTALL_INTERFACE:-Wl,-rpath,${tandem_installed_dependencies}>")
  endif()
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${export_name} TANDEM_INSTALLED ON
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
    INSTALL_RPATH "$ORIGIN;$ORIGIN/tandem")
  # Calls within the library then skip the dynamic linker's tables, and can be inlined.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
  endif()
  install(TARGETS ${target} EXPORT tandem_targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()

# For a target whose dependencies are not copied when it is installed.
function(tandem_keep_build_paths target)
  set_property(TARGET ${target} PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${tandem_dependency_dir})
endfunction()

# A library that is loaded when `entry` is first needed.
function(tandem_plugin target entry)
  if(NOT BUILD_SHARED_LIBS)
    # The reference to it is weak, which takes nothing from an archive.
    target_link_options(${target} INTERFACE LINKER:-u,${entry})
  endif()
  set_property(GLOBAL APPEND PROPERTY tandem_plugins ${target})
endfunction()

# Makes the plugins available to `program`: built beside it, or else linked into it.
function(tandem_use_plugins program)
  get_property(plugins GLOBAL PROPERTY tandem_plugins)
  if(plugins AND BUILD_SHARED_LIBS)
    add_dependencies(${program} ${plugins})
  else()
    target_link_libraries(${program} PRIVATE ${plugins})
  endif()
endfunction()
