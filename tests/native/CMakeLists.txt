# Builds the CPU kernels, by their own rules, into a program that needs no Python, so that an emulator can run it.
cmake_minimum_required(VERSION 3.20)
project(awq_runner LANGUAGES CXX)

option(SANITIZE "Build with ASan and UBSan, and with SIMDe standing in for AVX-512" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET kernels NORMALIZE "${PROJECT_SOURCE_DIR}/../../awq_cpu")

function(awq_add_extension name)
  list(REMOVE_ITEM ARGN bindings.cpp)
  add_executable(${name} ${ARGN} "${PROJECT_SOURCE_DIR}/runner.cpp")
  target_include_directories(${name} PRIVATE "${kernels}")
  set_target_properties(${name} PROPERTIES OUTPUT_NAME runner RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endfunction()

add_subdirectory("${kernels}" awq_cpu)

if(SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_cpu PRIVATE -O1 ${sanitizers})
  target_link_options(_cpu PRIVATE ${sanitizers})
  set_source_files_properties("${kernels}/isa/avx512.cpp" "${kernels}/isa/avx512_vnni.cpp" TARGET_DIRECTORY _cpu
                              PROPERTIES COMPILE_OPTIONS "-I${PROJECT_SOURCE_DIR}/simde;-Wno-psabi")
endif()
