# Decides whether the CUDA extension is built (AWQ_WITH_CUDA), and sets up nvcc if it is.

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")

set(AWQ_CUDA "$ENV{AWQ_CUDA}" CACHE STRING "1 demands CUDA, 0 leaves it out, empty builds it if nvcc is found")
if(NOT AWQ_CUDA MATCHES "^(0|1|ON|OFF)?$")
  message(FATAL_ERROR "AWQ_CUDA is '${AWQ_CUDA}'. Set it to 1 to demand CUDA, to 0 to leave it out, or unset it.")
endif()

set(AWQ_WITH_CUDA OFF)
if(AWQ_CUDA MATCHES "^(0|OFF)$")
  message(STATUS "awq: CUDA is left out, as AWQ_CUDA asks")
  return()
endif()

# Not check_language(): it takes a broken nvcc for a missing one, and the build would lose CUDA silently.
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH PATH_SUFFIXES bin
               HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda)
  if(NOT nvcc AND AWQ_CUDA)
    message(FATAL_ERROR "AWQ_CUDA=1, but nvcc was not found. Put it on PATH, or set CUDA_HOME or CUDACXX.")
  elseif(NOT nvcc)
    message(STATUS "awq: CUDA is left out, since nvcc was not found")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_ARCHITECTURES 75-virtual)  # For CMake's test of the compiler; the real list needs nvcc's version.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_CUDA_COMPILER_VERSION}, and awq needs 12.1 or later. "
                      "Point CUDA_HOME at a newer toolkit, or set AWQ_CUDA=0 to build for the CPU alone.")
endif()

awq_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_COMPILER_VERSION}" "$ENV{TORCH_CUDA_ARCH_LIST}")
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
add_compile_definitions("AWQ_CUDA_ARCHITECTURES=\"${architectures}\"")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
# "Declared but never referenced": for older cards, Hopper's kernels are empty and leave their constants unused.
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--diag-suppress=177>")
message(STATUS "awq: CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
set(AWQ_WITH_CUDA ON)
