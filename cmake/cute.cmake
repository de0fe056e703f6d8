# Sets moesaic_cute_include to the folder of CuTe's headers, whose cute/arch wraps the tensor-core instructions.
# They come with PyPI's nvidia-cutlass: pip installs it for its own builds, and other builds download it once.

set(moesaic_cute_include ${MOESAIC_CUTLASS_INCLUDE_DIR})
if(NOT moesaic_cute_include)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  if(SKBUILD)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.distribution('nvidia-cutlass').locate_file(''))"
      OUTPUT_VARIABLE download OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  else()
    file(READ ${PROJECT_SOURCE_DIR}/pyproject.toml pyproject)
    string(REGEX MATCH "nvidia-cutlass==([0-9.]+)" requirement "${pyproject}")
    set(download ${PROJECT_BINARY_DIR}/cutlass-${CMAKE_MATCH_1})
    if(NOT EXISTS ${download})
      message(STATUS "moesaic: downloading ${requirement}; MOESAIC_CUTLASS_INCLUDE_DIR names a copy instead")
      execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --no-compile --target ${download}
                              ${requirement} COMMAND_ERROR_IS_FATAL ANY)
    endif()
  endif()
  set(moesaic_cute_include ${download}/cutlass_library/source/include)
endif()
if(NOT EXISTS ${moesaic_cute_include}/cute/arch/mma_sm80.hpp)
  message(FATAL_ERROR "moesaic: MOESAIC_CUTLASS_INCLUDE_DIR must name CUTLASS's include folder; "
                      "${moesaic_cute_include} has no cute/arch")
endif()
