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

# tandem_add_unit(TARGET [-Os|-O1|-O0] FOLDER|FILE...): compiles these files, and the sources in these
# folders but not under them, as one unit. Their headers are then parsed, and their templates
# compiled, only once. No two of them may define the same name, even in an anonymous namespace.
#
# A level replaces the build type's, for code whose own time does not count. Add such units last: of
# an inline function's copies, the linker keeps the first.
function(tandem_add_unit target)
  set(folders ${ARGN})
  set(level "")
  if(ARGV1 MATCHES "^-O")
    list(POP_FRONT folders level)
  endif()
  list(TRANSFORM folders APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  list(TRANSFORM patterns REPLACE "\\.cpp/.*" ".cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  if(TANDEM_UNITY)
    string(REPLACE "${PROJECT_SOURCE_DIR}/" "tandem/" paths "${sources}")
    list(TRANSFORM paths REPLACE ".+" "#include \"\\0\"\n")
    list(JOIN paths "" text)
    list(GET folders 0 name)
    cmake_path(REMOVE_EXTENSION name)
    set(sources ${CMAKE_CURRENT_BINARY_DIR}/units/${name}.cpp)
    file(CONFIGURE OUTPUT ${sources} CONTENT "@text@" @ONLY)
    # GCC takes an included source for a header, in which an anonymous namespace is suspect.
    set_property(SOURCE ${sources} APPEND PROPERTY
      COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  if(level)
    set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:${level}>)
    # GCC crashes on a header that was precompiled at another level.
    set_property(SOURCE ${sources} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  endif()
  target_sources(${target} PRIVATE ${sources})
endfunction()

# Where a source's flags do not suit a precompiled header, GCC reads its text. Clang would stop.
function(tandem_precompile target)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  endif()
  target_precompile_headers(${target} ${ARGN})
  target_compile_options(${target} PRIVATE -Wno-error=invalid-pch)
  # Without this, ccache passes over every source that uses one.
  get_target_property(launcher ${target} CXX_COMPILER_LAUNCHER)
  if(launcher MATCHES "ccache")
    set_property(TARGET ${target} PROPERTY
      CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${launcher})
  endif()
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
  target_compile_options(${target} PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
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

# Makes the plugins available to `program`: built beside it, or else linked into it. A shared
# tandem::cuda is of use only with a driver, so it is built only when it is asked for, or with all.
function(tandem_use_plugins program)
  get_property(plugins GLOBAL PROPERTY tandem_plugins)
  if(BUILD_SHARED_LIBS)
    foreach(plugin IN LISTS plugins)
      if(NOT plugin STREQUAL "tandem_cuda")
        add_dependencies(${program} ${plugin})
      endif()
    endforeach()
  else()
    target_link_libraries(${program} PRIVATE ${plugins})
  endif()
endfunction()
