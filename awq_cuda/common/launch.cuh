// Launching a kernel so that its start overlaps the end of the one before it.
#pragma once

#include <atomic>

#include "common/device.h"

#define AWQ_TRY(call)                                                         \
  do {                                                                        \
    if (const cudaError_t error = (call); error != cudaSuccess) return error; \
  } while (false)

namespace awq {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kIsHopperCode = true;
#else
constexpr bool kIsHopperCode = false;
#endif

// A grid of one dimension. Too many blocks make the launch fail, rather than wrap around.
inline dim3 line_of(int64_t blocks) { return dim3(blocks <= INT32_MAX ? unsigned(blocks) : 0); }

// Lets the next kernel in the stream start, as far as its own `wait_for_previous_kernel`.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a thread may read only constants, such as weights, and may write nothing.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Every kernel that is launched through this must call `wait_for_previous_kernel`.
struct Launch {
  Launch(const Device& device, dim3 grid, dim3 block, int shared_bytes, cudaStream_t stream, int cluster_size = 1)
      : config{grid, block, size_t(shared_bytes), stream, attributes, 0}, device_index(device.index),
        shared_limit(device.shared_bytes_per_block) {
    if (cluster_size > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(cluster_size), 1, 1};
    if (device.overlaps_kernels) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    }
  }
  Launch(const Launch&) = delete;

  // For blocks of half an SM, if the card can hold them one to an SM. While another kernel runs, they would go wherever
  // there is room, often two to an SM. That can double their time, as an SM reads little faster than its share of the
  // bus. So they ask for just over half, which still fits beside another kernel's `Device::half_budget`. Two such grids
  // can't overlap, but if they are alike the second needn't ask: it finds one place beside each block of the first.
  void keep_blocks_apart(const Device& device, int clusters, int cluster_size) {
    const int blocks = clusters * cluster_size;
    if (clusters > device.cluster_capacity[cluster_size] || blocks == last_blocks_apart()) return;
    blocks_apart = blocks, config.dynamicSmemBytes = device.shared_budget(2) + 1;
  }

  template <auto kKernel, typename... Arguments>
  cudaError_t run(const Arguments&... arguments) const {
    if (config.dynamicSmemBytes > size_t(shared_limit)) return kTooLargeForCard;
    static std::atomic<bool> limit_raised[kMaxDevices];
    if (!limit_raised[device_index]) {
      AWQ_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit));
      AWQ_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared));
      limit_raised[device_index] = true;
    }
    if (config.dynamicSmemBytes > kRoomForSmallKernels) last_blocks_apart() = blocks_apart;
    // CUDA 12.1 hides the template cudaLaunchKernelEx from MSVC. The C function converts nothing, so types must match.
    void (*const kernel)(Arguments...) = kKernel;
    const void* addresses[] = {&arguments...};
    return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), const_cast<void**>(addresses));
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config;

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  // In this thread's last kernel that wasn't a small one. It decides only a time, never a result.
  static int& last_blocks_apart() {
    thread_local int blocks = 0;
    return blocks;
  }

  int device_index, shared_limit, blocks_apart = 0;
};

}  // namespace awq
