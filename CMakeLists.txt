cmake_minimum_required(VERSION 3.25)

# With clang's precompiled headers a file takes seconds, and with g++ about a minute.
if(NOT DEFINED CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  execute_process(COMMAND "${CMAKE_CURRENT_LIST_DIR}/scripts/find-llvm"
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # The system's own clang++ may be too old for C++20.
  find_program(CLANG clang++ PATHS "${prefix}/bin" NO_DEFAULT_PATH)
  find_program(CLANG clang++-22)
  if(CLANG)
    set(CMAKE_CXX_COMPILER "${CLANG}")
  endif()
endif()
project(fly_torch LANGUAGES CXX)

option(FLY_BUILD_TOOLS "Build fly-torch-opt and the tests' native tools" ON)
option(FLY_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(FLY_LIBRARY_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where the libraries go")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
list(APPEND CMAKE_MODULE_PATH "${CMAKE_SOURCE_DIR}/cmake")
find_package(StaticMLIR REQUIRED)

add_compile_options(-O1 -DNDEBUG -fPIC -ffunction-sections -fdata-sections -ffp-contract=off
  -Wall -Wextra -Wno-missing-field-initializers -Wno-unused-parameter)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
endif()
if(EXISTS "${LLVM_PREFIX}/bin/ld.lld" AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  add_link_options("--ld-path=${LLVM_PREFIX}/bin/ld.lld")
endif()
if(FLY_SANITIZE)
  # LLVM's own objects are not instrumented, so its headers must not poison what they share.
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize=vptr,function
    -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined -shared-libsan)
endif()
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${CCACHE}")
endif()

# A part of the Python package. The parts find each other in their own folder.
function(ship target)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${FLY_LIBRARY_DIR}"
    INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON DEFINE_SYMBOL "")
  if(NOT FLY_SANITIZE)
    target_link_options(${target} PRIVATE -s
      "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,SHARED_LIBRARY>:LINKER:--no-undefined>")
  endif()
  install(TARGETS ${target} DESTINATION fly_torch)
endfunction()

add_subdirectory(backend/Runtime)
add_subdirectory(backend)
add_subdirectory(csrc)

if(FLY_BUILD_TOOLS)
  add_executable(fly-torch-opt backend/tools/fly-torch-opt.cpp)
  target_link_libraries(fly-torch-opt PRIVATE fly_backend)
  target_precompile_headers(fly-torch-opt REUSE_FROM fly_backend)

  file(GLOB simulator_sources CONFIGURE_DEPENDS tests/simulator/*.cpp)
  add_library(fly_simulator MODULE ${simulator_sources})
  target_link_libraries(fly_simulator PRIVATE StaticMLIR)

  add_library(fly_facts_checker MODULE tests/fuzzer/FactsChecker.cpp)
  target_link_libraries(fly_facts_checker PRIVATE fly_backend)
  target_precompile_headers(fly_facts_checker REUSE_FROM fly_backend)
  set_target_properties(fly_facts_checker PROPERTIES DEFINE_SYMBOL "")
endif()
