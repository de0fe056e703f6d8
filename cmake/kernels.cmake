# Compiles the operations once, for both the C++ library and the PyTorch binding.

# No contraction on either back end: a formula shared by two kernels must round the same way in both.
add_library(moesaic_options INTERFACE)
target_include_directories(moesaic_options INTERFACE include src)
target_compile_options(moesaic_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;--expt-relaxed-constexpr>")

set(moesaic_objects)
macro(moesaic_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE moesaic_options)
  list(APPEND moesaic_objects ${name})
endmacro()

file(GLOB host_sources CONFIGURE_DEPENDS src/core/*.cpp src/ops/*/*.cpp src/layers/*.cpp)
moesaic_add_objects(moesaic_host ${host_sources})
set_source_files_properties(src/core/backend.cpp PROPERTIES
  COMPILE_DEFINITIONS MOESAIC_WHY_NO_CUDA="${moesaic_why_no_cuda}")

# The linker keeps the first copy of an inline function, so the plainest instruction set comes first.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp src/ops/*/cpu/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/openmp_context\\.cpp$")
moesaic_add_objects(moesaic_baseline ${cpu_sources})
target_compile_options(moesaic_baseline PRIVATE -DMOESAIC_VECTOR_BYTES=16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  moesaic_add_objects(moesaic_avx2 ${cpu_sources})
  target_compile_options(moesaic_avx2 PRIVATE -DMOESAIC_VECTOR_BYTES=32 -mavx2 -mfma -mf16c -mpopcnt)
  moesaic_add_objects(moesaic_avx512 ${cpu_sources})
  # GCC 12 mistakes the undefined vector inside its own AVX-512 intrinsics for an uninitialised one.
  target_compile_options(moesaic_avx512 PRIVATE -DMOESAIC_VECTOR_BYTES=64 -mavx512f -mavx512bw -mavx512dq
    -mavx512vl -mfma -mf16c -mpopcnt $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
endif()

macro(moesaic_add_cuda_objects name architectures)
  moesaic_add_objects(${name} ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${moesaic_cute_include})
  foreach(architecture ${architectures})
    string(REGEX REPLACE "(.*)-real" "-gencode=arch=compute_\\1,code=sm_\\1" flag ${architecture})
    string(REGEX REPLACE "(.*)-virtual" "-gencode=arch=compute_\\1,code=compute_\\1" flag ${flag})
    target_compile_options(${name} PRIVATE ${flag})
  endforeach()
endmacro()

if(moesaic_architectures)
  include(${CMAKE_CURRENT_LIST_DIR}/cute.cmake)
  target_compile_definitions(moesaic_options INTERFACE MOESAIC_WITH_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/*.cu)
  file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS src/*_sm90.cu)
  list(REMOVE_ITEM cuda_sources ${sm90_sources})
  moesaic_add_cuda_objects(moesaic_cuda "${moesaic_architectures}" ${cuda_sources})
  set_source_files_properties(src/cuda/runtime/device.cu PROPERTIES
    COMPILE_DEFINITIONS MOESAIC_ARCHITECTURES="${moesaic_architectures_text}")
  if("90a-real" IN_LIST moesaic_architectures)
    moesaic_add_cuda_objects(moesaic_sm90 90a-real ${sm90_sources})
    target_compile_definitions(moesaic_cuda PRIVATE MOESAIC_WITH_SM90)
  endif()
endif()

function(moesaic_link_kernels target)
  foreach(objects IN LISTS moesaic_objects)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:moesaic_options>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  if(moesaic_architectures)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()
