cmake_minimum_required(VERSION 3.28)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type")
endif()

project(awq LANGUAGES CXX)

include(cmake/Extension.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(awq_cpu)
if(AWQ_WITH_CUDA)
  add_subdirectory(awq_cuda)
endif()
