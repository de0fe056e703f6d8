# Compiles the operations once, for both the C++ library and the PyTorch binding.

if(NOT MOESAIC_CUDA STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    enable_language(CUDA)
    find_package(CUDAToolkit 12.0 REQUIRED)
    set(moesaic_with_cuda ON)
  elseif(NOT MOESAIC_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "MOESAIC_CUDA is ${MOESAIC_CUDA}, but nvcc was not found")
  endif()
endif()

# No contraction on either back end: a formula shared by two kernels must round the same way in both.
add_library(moesaic_options INTERFACE)
target_include_directories(moesaic_options INTERFACE include src)
target_compile_definitions(moesaic_options INTERFACE $<$<BOOL:${moesaic_with_cuda}>:MOESAIC_WITH_CUDA>)
target_compile_options(moesaic_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;--expt-relaxed-constexpr>")

set(moesaic_objects)
macro(moesaic_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE moesaic_options)
  list(APPEND moesaic_objects ${name})
endmacro()

file(GLOB host_sources CONFIGURE_DEPENDS src/*/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/src/(cpu|openmp|torch)/[^/]*$")
moesaic_add_objects(moesaic_host ${host_sources})

# The linker keeps the first copy of an inline function, so the plainest instruction set comes first.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp src/*/cpu/*.cpp)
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

if(moesaic_with_cuda)
  file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/*/cuda/*.cu)
  moesaic_add_objects(moesaic_cuda ${cuda_sources})
  # Spelled out because older CMake does not know "90a".
  foreach(architecture IN LISTS MOESAIC_CUDA_ARCHITECTURES)
    string(REGEX REPLACE "-.*" "" number ${architecture})
    if(NOT architecture MATCHES "-virtual")
      target_compile_options(moesaic_cuda PRIVATE -gencode=arch=compute_${number},code=sm_${number})
    endif()
    if(NOT architecture MATCHES "-real")
      target_compile_options(moesaic_cuda PRIVATE -gencode=arch=compute_${number},code=compute_${number})
    endif()
  endforeach()
endif()

function(moesaic_link_kernels target)
  foreach(objects IN LISTS moesaic_objects)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:moesaic_options>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  if(moesaic_with_cuda)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()
