// What the host knows of a card, and the few driver calls that the runtime API doesn't offer.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common/cache.h"
#include "common/integers.h"

namespace awq {

constexpr int kMaxDevices = 64;
constexpr int kRoomForSmallKernels = 3 * 1024;  // shared memory for the likes of a norm, waiting between two matmuls
constexpr int kMaxClusterSize = 8;              // the largest that every card with clusters can schedule

// From a launch that needs more than one SM has. Nothing has run, so the caller may take a slower path.
constexpr cudaError_t kTooLargeForCard = cudaErrorLaunchOutOfResources;

// The shared memory that a block has on every card that can run this code.
constexpr int kTuringSharedBytes = 64 * 1024;
AWQ_HOST_DEVICE constexpr int sure_shared_bytes(int architecture) {
  return architecture < 80 ? kTuringSharedBytes : 99 * 1024;
}

// By compute capability. The A100, H100 and B200 have wide tensor cores. GeForce cards and the L40 have a quarter of
// their rate, and no attribute tells those from the workstation cards that have half.
constexpr double mma_clocks_of(int major, int minor) {
  return (major == 8 && minor == 0) || major == 9 || major == 10 ? 8 : 32;
}

struct Device {
  int index;
  int code_architecture;  // what the code that it runs was compiled for: 80 for compute_80, even on a later card
  bool has_wgmma;         // whether that code is sm_90a
  bool overlaps_kernels;  // whether a kernel may start before the one ahead of it has ended
  int sm_count;
  double bytes_per_clock;  // the memory's bandwidth, by the SMs' clock
  double mma_clocks;       // that one of an SM's four tensor cores takes over a 16 x 8 x 16 mma with fp32 sums
  int shared_bytes_per_block;
  int shared_bytes_per_sm;
  // Clusters of each size that fit at one block an SM. A cluster can't span GPCs, so some SMs are left over.
  int cluster_capacity[kMaxClusterSize + 1];

  // The shared memory that a block may use so that `blocks` of them fit an SM.
  int shared_budget(int blocks) const {
    const int reserved = shared_bytes_per_sm - shared_bytes_per_block;
    return shared_bytes_per_sm / blocks - reserved;
  }

  // For a block that may share its SM with one of the kernel before or after it.
  int half_budget() const { return shared_budget(2) - kRoomForSmallKernels; }
};

// Makes a card current for one scope, and puts the thread's context back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  cudaError_t status() const { return status_; }
  const Device& device() const { return *device_; }  // only if status() is cudaSuccess

 private:
  cudaError_t status_;
  const Device* device_ = nullptr;
  CUcontext previous_ = nullptr;
  bool entered_ = false;
};

// TMA needs a map aligned to 64 bytes. cuda.h asks for that only if `__cplusplus` says C++11, and MSVC's
// doesn't. /Zc:__cplusplus is no cure: CUDA 13 then asks for 128, which MSVC refuses for a parameter (C2719).
struct alignas(alignof(CUtensorMap) > 64 ? alignof(CUtensorMap) : 64) TensorMap : CUtensorMap {};

// Describes a row-major matrix of 16-bit values to TMA, which then moves tiles (its "boxes") of `box_rows` x 64 values
// with the 128-byte swizzle, and reads zeros for whatever lies outside the matrix.
cudaError_t make_tensor_map(TensorMap* map, const void* matrix, int rows, int columns, int box_rows);

// The same for a cache, as one matrix of slots for each head.
cudaError_t make_cache_tensor_map(TensorMap* map, const Cache& cache, int slots, int heads, int head_size,
                                  int box_rows);

}  // namespace awq
