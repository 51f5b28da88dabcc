awq_add_extension(_cuda
  attention/attention.cu
  attention/mma.cu
  attention/wgmma.cu
  bindings.cpp
  common/device.cu
  elementwise/gate.cu
  elementwise/norm.cu
  elementwise/rotary.cu
  gemm/decode.cu
  gemm/mma.cu
  gemm/plan.cpp
  gemm/wgmma.cu
)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
