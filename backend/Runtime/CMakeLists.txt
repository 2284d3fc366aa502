# It has no include path to LLVM, so it cannot come to depend on it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fly_runtime SHARED ${sources})
target_include_directories(fly_runtime PUBLIC "${PROJECT_SOURCE_DIR}/backend")
target_compile_options(fly_runtime PRIVATE -O2 -fno-plt -fno-semantic-interposition)
target_link_libraries(fly_runtime PRIVATE ${ZLIB_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(fly_runtime PROPERTIES CXX_VISIBILITY_PRESET default)
ship(fly_runtime)
