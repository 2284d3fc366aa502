cmake_minimum_required(VERSION 3.25)
project(run_package LANGUAGES CXX)

# Python only says where its packages are. To do without it, set both folders.
foreach(package torch fly_torch)
  if(NOT ${package}_FOLDER)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE ${package}_FOLDER OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  endif()
endforeach()

# find_package(Torch) would serve too, but with a CUDA build of torch it asks for the CUDA toolkit.
add_executable(run_package main.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE "${torch_FOLDER}/include")
target_link_directories(run_package PRIVATE "${torch_FOLDER}/lib" "${fly_torch_FOLDER}")
# The program calls nothing in the first or the last: they register what a package calls.
target_link_libraries(run_package PRIVATE -Wl,--no-as-needed torch torch_cpu c10 fly_ops)
