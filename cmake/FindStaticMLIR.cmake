# Finds MLIR 22 and defines the target StaticMLIR, which links it, LLVM and lld statically.
#
# The packages' own CMake targets name the shared libLLVM, which a wheel cannot rely on and which
# would clash with the LLVM inside Triton. So the archives are linked by name.

execute_process(COMMAND "${CMAKE_CURRENT_LIST_DIR}/../scripts/find-llvm"
  OUTPUT_VARIABLE found_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE advice)
if(NOT found_prefix)
  message(FATAL_ERROR "${advice}")
endif()
set(LLVM_PREFIX "${found_prefix}")
message(STATUS "Using MLIR in ${LLVM_PREFIX}")
if(EXISTS "${LLVM_PREFIX}/oldest/lib/libstdc++.so")
  include(Portable)
endif()

find_program(MLIR_TBLGEN mlir-tblgen PATHS "${LLVM_PREFIX}/bin" NO_DEFAULT_PATH REQUIRED)
file(GLOB archives "${LLVM_PREFIX}/lib/libMLIR*.a" "${LLVM_PREFIX}/lib/libLLVM*.a"
  "${LLVM_PREFIX}/lib/libPolly*.a" "${LLVM_PREFIX}/lib/liblldELF.a"
  "${LLVM_PREFIX}/lib/liblldCommon.a")
# These define a main() or a second copy of a library function.
list(FILTER archives EXCLUDE REGEX "(Test|Fuzz|TableGen\\.|Tblgen|Runner|_static)")
find_library(ZLIB_LIBRARY NAMES z HINTS "${LLVM_PREFIX}/lib" REQUIRED)
find_library(ZSTD_LIBRARY NAMES zstd HINTS "${LLVM_PREFIX}/lib" REQUIRED)
find_package(Threads REQUIRED)

add_library(StaticMLIR INTERFACE)
target_include_directories(StaticMLIR SYSTEM INTERFACE "${LLVM_PREFIX}/include")
target_link_libraries(StaticMLIR INTERFACE -Wl,--start-group ${archives} -Wl,--end-group
  ${ZLIB_LIBRARY} ${ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(StaticMLIR INTERFACE -Wl,--gc-sections -Wl,--exclude-libs,ALL -Wl,--as-needed
  -Wl,--build-id=sha1)
