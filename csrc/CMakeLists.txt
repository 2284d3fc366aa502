find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Without importing it, which for torch takes seconds.
function(find_python_package result name)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "Building needs ${name}, which ${Python_EXECUTABLE} does not have")
  endif()
  file(REAL_PATH "${folder}" folder)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(torch_folder torch)
find_python_package(pybind11_folder pybind11)

# Torch's own CMake package would ask a CUDA build for the toolkit, and link its GPU library.
file(GLOB ops_sources CONFIGURE_DEPENDS ops/*.cpp)
add_library(fly_ops SHARED ${ops_sources})
target_include_directories(fly_ops PRIVATE .)
target_include_directories(fly_ops SYSTEM PRIVATE "${torch_folder}/include")
target_compile_definitions(fly_ops PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_compile_options(fly_ops PRIVATE -O2 -fno-plt)
target_link_libraries(fly_ops PRIVATE fly_runtime "${torch_folder}/lib/libtorch_cpu.so"
  ${CMAKE_DL_LIBS})
ship(fly_ops)

file(GLOB python_sources CONFIGURE_DEPENDS python/*.cpp)
Python_add_library(fly_python MODULE WITH_SOABI ${python_sources})
target_include_directories(fly_python PRIVATE .)
target_include_directories(fly_python SYSTEM PRIVATE "${pybind11_folder}/include")
target_compile_options(fly_python PRIVATE ${PORTABLE_PYTHON_OPTIONS})
target_link_libraries(fly_python PRIVATE fly_runtime)
set_target_properties(fly_python PROPERTIES OUTPUT_NAME _C)
ship(fly_python)
