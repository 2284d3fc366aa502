set(generated)
file(GLOB definitions CONFIGURE_DEPENDS Dialect/*.td)
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/Dialect")
# A file that comes out the same is not written, so editing one dialect does not rebuild the other.
function(tablegen dialect part generator)
  set(suffixes h cpp)
  set(kinds decls defs)
  foreach(suffix kind IN ZIP_LISTS suffixes kinds)
    set(path "${CMAKE_CURRENT_BINARY_DIR}/Dialect/${dialect}${part}.${suffix}.inc")
    add_custom_command(OUTPUT "${path}"
      COMMAND "${MLIR_TBLGEN}" -gen-${generator}-${kind} -I "${LLVM_PREFIX}/include"
        -I "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}/Dialect/${dialect}.td"
        -o "${path}" --write-if-changed
      DEPENDS ${definitions})
    list(APPEND generated "${path}")
  endforeach()
  set(generated ${generated} PARENT_SCOPE)
endfunction()
foreach(dialect Fly Graph)
  tablegen(${dialect} Dialect dialect)
  tablegen(${dialect} Enums enum)
  tablegen(${dialect} Types typedef)
  tablegen(${dialect} Ops op)
endforeach()
tablegen(Graph Attributes attrdef)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(tools/[^/]*|Runtime/[^/]*|Driver/Entry.cpp)$")
add_library(fly_backend STATIC ${sources} ${generated})
target_include_directories(fly_backend PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(fly_backend SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(fly_backend PUBLIC StaticMLIR fly_runtime)
target_precompile_headers(fly_backend PRIVATE Prelude.h)

add_library(fly_compiler SHARED Driver/Entry.cpp)
target_link_libraries(fly_compiler PRIVATE fly_backend)
target_precompile_headers(fly_compiler REUSE_FROM fly_backend)
target_link_options(fly_compiler PRIVATE
  "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Driver/exports.map")
ship(fly_compiler)
