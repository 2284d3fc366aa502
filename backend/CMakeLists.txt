set(generated)
file(GLOB definitions CONFIGURE_DEPENDS Dialect/*.td)
function(tablegen output generator)
  set(path "${CMAKE_CURRENT_BINARY_DIR}/Dialect/${output}")
  add_custom_command(OUTPUT "${path}"
    COMMAND "${MLIR_TBLGEN}" ${generator} -I "${LLVM_PREFIX}/include" -I "${CMAKE_CURRENT_SOURCE_DIR}"
      "${CMAKE_CURRENT_SOURCE_DIR}/Dialect/Fly.td" -o "${path}" --write-if-changed
    DEPENDS ${definitions})
  set(generated ${generated} "${path}" PARENT_SCOPE)
endfunction()
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/Dialect")
tablegen(FlyDialect.h.inc -gen-dialect-decls)
tablegen(FlyDialect.cpp.inc -gen-dialect-defs)
tablegen(FlyEnums.h.inc -gen-enum-decls)
tablegen(FlyEnums.cpp.inc -gen-enum-defs)
tablegen(FlyTypes.h.inc -gen-typedef-decls)
tablegen(FlyTypes.cpp.inc -gen-typedef-defs)
tablegen(FlyOps.h.inc -gen-op-decls)
tablegen(FlyOps.cpp.inc -gen-op-defs)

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
