# From the repository's root:
#   cmake -S . -B build/library && cmake --build build/library -j && cmake --install build/library --prefix build/prefix
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$PWD/build/prefix && cmake --build build/example
#   build/example/route_tokens
cmake_minimum_required(VERSION 3.25)
project(route_tokens LANGUAGES CXX)

find_package(moesaic REQUIRED)
add_executable(route_tokens route_tokens.cpp)
target_link_libraries(route_tokens PRIVATE moesaic::moesaic)

# Only for the program's own allocations and copies: moesaic's headers need no CUDA.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(route_tokens PRIVATE WITH_CUDA)
  target_link_libraries(route_tokens PRIVATE CUDA::cudart_static)
endif()
