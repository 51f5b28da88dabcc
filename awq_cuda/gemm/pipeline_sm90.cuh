// The warp-specialized pipeline of the Hopper kernels: stages in shared memory, which TMA fills and consumer warps
// read. Each stage has a full and an empty mbarrier, as in CUTLASS's PipelineTmaAsync.
//
// Weights and activations each have a producer thread. Weights don't depend on the previous kernel, so with
// programmatic dependent launch the stages are full of them by the time that kernel ends.
#pragma once

#include "common/sm90.cuh"
#include "gemm/w4a16.h"

namespace awq::gemm {

constexpr int kProducerWarps = 2;
constexpr int kMostPrefetchedBytes = 48 * 1024;  // by one block; the whole grid's must stay in L2
constexpr int kNotesOffset =
    (kMaxPipelineStages + 1) * 2 * Barrier::kBytes;  // the rest of `kBarrierBytes` is the kernel's

// One thread's position in the pipeline. Shared memory holds the barriers, `spare_bytes` for the kernel's own use, the
// stages' activations, then their weights. All but the weights come in multiples of 1024 bytes, as the swizzle needs.
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(SharedAddress shared, int spare_bytes, int stages, int activation_bytes,
                                      int weight_bytes)
      : shared_(shared), start_(spare() + spare_bytes), stages_(stages), activation_bytes_(activation_bytes),
        weight_bytes_(weight_bytes) {}

  // All threads call this, and then meet at a barrier.
  __device__ __forceinline__ void init_barriers(int consumer_warps) const {
    static_assert(kNotesOffset <= kBarrierBytes);
    if (threadIdx.x < stages_) {
      barrier(threadIdx.x, 0).init(kProducerWarps);
      barrier(threadIdx.x, 1).init(consumer_warps * kWarpSize);
      fence_barrier_init();
    }
  }

  __device__ __forceinline__ Barrier full_barrier() const { return barrier(stage_, 0); }
  __device__ __forceinline__ Barrier spare_barrier() const { return barrier(kMaxPipelineStages, 0); }
  __device__ __forceinline__ Barrier start_barrier() const { return barrier(kMaxPipelineStages, 1); }
  __device__ __forceinline__ void consumer_wait() const { full_barrier().wait(phase_); }

  // A producer waits for the stage to be free, and announces what it will copy there.
  __device__ __forceinline__ void producer_acquire(int bytes) const {
    empty_barrier().wait(phase_ ^ 1);
    full_barrier().arrive_expecting(bytes);
  }

  // Every consumer thread says for itself that it has read the stage, so that racecheck can follow.
  __device__ __forceinline__ void consumer_release() const { empty_barrier().arrive(); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
  }

  __device__ __forceinline__ SharedAddress spare() const { return shared_ + kBarrierBytes; }
  __device__ __forceinline__ SharedAddress activations() const { return start_ + stage_ * activation_bytes_; }
  __device__ __forceinline__ SharedAddress weights() const {
    return start_ + stages_ * activation_bytes_ + stage_ * weight_bytes_;
  }

 private:
  __device__ __forceinline__ Barrier empty_barrier() const { return barrier(stage_, 1); }
  __device__ __forceinline__ Barrier barrier(int stage, int which) const {
    return {shared_ + (2 * stage + which) * Barrier::kBytes};
  }

  SharedAddress shared_, start_;
  int stages_, activation_bytes_, weight_bytes_;
  int stage_ = 0;
  uint32_t phase_ = 0;  // the parity of the barriers, which flips on each pass through the stages
};

// Spaces out the reads that a block makes while the previous kernel runs. Memory serves requests in order, so a burst
// would hold up the few reads of a small kernel for microseconds.
class Pacer {
 public:
  // The clocks that a kilobyte takes, at one SM's share of the bus.
  static int fair_share(const Device& device) { return int(1024 * device.sm_count / device.bytes_per_clock); }

  // `started` ends its first phase when the previous kernel has ended.
  __device__ __forceinline__ Pacer(Barrier started, int clocks_per_kilobyte)
      : started_(started), clocks_per_kilobyte_(clocks_per_kilobyte), next_(now()) {}

  // Waits for the turn of so many bytes. Once the previous kernel has ended, it returns false at once.
  __device__ __forceinline__ bool admits(int bytes) {
    do {
      if (started_.has_passed(0)) return false;
    } while (int(now() - next_) < 0);
    next_ += bytes * clocks_per_kilobyte_ / 1024;
    return true;
  }

 private:
  static __device__ __forceinline__ uint32_t now() { return uint32_t(clock()); }

  const Barrier started_;
  const int clocks_per_kilobyte_;
  uint32_t next_;
};

// Loads `k_tiles` of each panel into the current stage, as [panel][stage_k_tiles]. `from(panel)` is a panel's first.
template <int kMostPanels, typename From>
__device__ __forceinline__ void fill_weights(const Pipeline& pipeline, From from, int panel_bytes, int panels,
                                             int k_tiles, int stage_k_tiles, uint64_t policy) {
  pipeline.producer_acquire(panels * k_tiles * panel_bytes);
#pragma unroll
  for (int panel = 0; panel < kMostPanels && panel < panels; ++panel) {
    tma_load_bulk(pipeline.weights() + panel * stage_k_tiles * panel_bytes, from(panel), k_tiles * panel_bytes,
                  pipeline.full_barrier(), policy);
  }
}

// Loads `k_tiles` of activations into the current stage, as an x tile for each [k_tile][half].
__device__ __forceinline__ void fill_activations(const Pipeline& pipeline, const TensorMap& x, int x_tile_tokens,
                                                 int first_token, int first_k_tile, int k_tiles) {
  const int x_tile_bytes = x_tile_tokens * kSwizzleBytes;
  pipeline.producer_acquire(k_tiles * kTileHalves * x_tile_bytes);
  for (int half = 0; half < k_tiles * kTileHalves; ++half) {
    const int input = first_k_tile * kTileInputs + half * kHalfInputs;
    tma_load(pipeline.activations() + half * x_tile_bytes, x, first_token, input, pipeline.full_barrier());
  }
}

// The K tiles that fall to this block, where the blocks of a cluster split K. The grid is (splits, clusters).
struct SplitK {
  __device__ __forceinline__ SplitK(int first, int end) : first_k_tile(first), end_k_tile(end) {
    if (count() == 1) return;
    first_k_tile = first + (end - first) * index() / count();
    end_k_tile = first + (end - first) * (index() + 1) / count();
  }

  static __device__ __forceinline__ int index() { return blockIdx.x; }
  static __device__ __forceinline__ int count() { return gridDim.x; }

  int first_k_tile, end_k_tile;
};

}  // namespace awq::gemm
