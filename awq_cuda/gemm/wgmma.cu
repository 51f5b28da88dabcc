// The W4A16 matmul on Hopper, from one token to prefill.
//
// Two producer threads fill a ring of stages through the copy engine, one with weights and one with activations.
// Weights don't depend on the previous kernel, so the ring is full of them by the time that kernel ends. Consumer
// warpgroups dequantize one chunk into registers while the tensor cores multiply the chunk before it.
//
// With many patches of y, each block works through several. With few, the blocks of a cluster divide one patch's
// inputs and add up their sums through each other's shared memory: in a fixed order, and with no workspace.
#include <algorithm>

#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "gemm/dequantize.cuh"
#include "gemm/output.cuh"

namespace awq::gemm {
namespace {

template <int kTokens_, int kWarpgroups_, int kWarpStrips_>
struct Shape {
  static constexpr int kTokens = kTokens_, kWarpgroups = kWarpgroups_, kWarpStrips = kWarpStrips_;

  static constexpr int kPanels = kWarpgroups * kWarpStrips;
  static constexpr int kRows = kPanels * kPanelRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kSumBytes = kRows * kTokens * sizeof(float);
  static constexpr int kChunkSteps = kHalfSteps / kWarpStrips;

  // The largest patches need the producers' registers too, and only a whole warpgroup can hand those over.
  static constexpr int kSumRegisters = kWarpStrips * kBlocks * 4;
  static constexpr bool kMovesRegisters = kSumRegisters > 96;
  static_assert(!kMovesRegisters || kWarpgroups == 2);

  static constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + (kMovesRegisters ? kWarpgroupWarps : 2)) * kWarpSize;
  static constexpr int kBlocksPerSm = kSumRegisters <= 32 && kPanels <= 2 ? 2 : 1;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

// A position in the ring. Shared memory is [barriers][stage][half][box], then [stage][panel][strip].
template <typename S, int kGroup>
class Ring {
 public:
  static constexpr int kStripBytes = strip_bytes(kGroup), kPanelBytes = kPanelStrips * kStripBytes;
  static constexpr int kWeightBytes = S::kPanels * kPanelBytes, kActivationBytes = kTileHalves * S::kBoxBytes;
  static_assert(kMaxWgmmaStages * 2 * Barrier::kBytes <= kWgmmaBarrierBytes);

  __device__ __forceinline__ Ring(SharedAddress shared, int stages) : shared_(shared), stages_(stages) {}

  __device__ __forceinline__ void init_barriers() const {
    constexpr int kProducers = 2;
    if (threadIdx.x < stages_) {
      barrier(threadIdx.x, 0).init(kProducers);
      barrier(threadIdx.x, 1).init(S::kConsumerWarps);
      publish_barriers();
    }
    __syncthreads();
  }

  __device__ __forceinline__ Barrier filled() const { return barrier(slot_, 0); }
  __device__ __forceinline__ Barrier drained() const { return barrier(slot_, 1); }
  __device__ __forceinline__ void wait_until_filled() const { filled().wait(lap_); }
  __device__ __forceinline__ void wait_until_drained() const { drained().wait(lap_ ^ 1); }

  __device__ __forceinline__ SharedAddress start() const { return shared_ + kWgmmaBarrierBytes; }
  __device__ __forceinline__ SharedAddress activations() const { return start() + slot_ * kActivationBytes; }
  __device__ __forceinline__ SharedAddress weights() const {
    return start() + stages_ * kActivationBytes + slot_ * kWeightBytes;
  }

  __device__ __forceinline__ void advance() {
    if (++slot_ == stages_) slot_ = 0, lap_ ^= 1;
  }

 private:
  __device__ __forceinline__ Barrier barrier(int slot, int which) const {
    return {shared_ + (2 * slot + which) * Barrier::kBytes};
  }

  SharedAddress shared_;
  int stages_, slot_ = 0;
  uint32_t lap_ = 0;
};

// The patches and input tiles of this block. The grid is (splits, clusters).
template <typename S>
struct Schedule {
  struct Patch {
    int first_panel, first_token;
  };

  __device__ __forceinline__ explicit Schedule(const Problem& problem)
      : row_patches(ceil_div(problem.outputs, S::kRows)), token_patches(ceil_div(problem.tokens, S::kTokens)),
        first_tile(problem.tiles() * split() / splits()), end_tile(problem.tiles() * (split() + 1) / splits()) {}

  static __device__ __forceinline__ int split() { return blockIdx.x; }
  static __device__ __forceinline__ int splits() { return gridDim.x; }

  // Patches go through all rows for one band of tokens at a time, so that the band stays in L2.
  template <typename Visit>
  __device__ __forceinline__ void for_each_patch(Visit visit) const {
    constexpr int kBandPatches = 1024 / S::kTokens;
    for (int index = blockIdx.y; index < row_patches * token_patches; index += gridDim.y) {
      const int band_start = index / (kBandPatches * row_patches) * kBandPatches;
      const int band_width = min(kBandPatches, token_patches - band_start), in_band = index - band_start * row_patches;
      visit(Patch{in_band / band_width * S::kPanels, (band_start + in_band % band_width) * S::kTokens});
    }
  }

  int row_patches, token_patches, first_tile, end_tile;
};

template <typename S, int kGroup>
__device__ __forceinline__ void produce_weights(const Problem& problem, const Schedule<S>& schedule, Ring<S, kGroup> ring) {
  constexpr int kPanelBytes = Ring<S, kGroup>::kPanelBytes;
  const uint64_t policy = cache_policy(schedule.token_patches == 1);
  schedule.for_each_patch([&](auto patch) {
    // Past the last panel, the last is read again and its sums are dropped.
    const char* panels[S::kPanels];
#pragma unroll
    for (int p = 0; p < S::kPanels; ++p) {
      const int64_t panel = min(patch.first_panel + p, problem.panels() - 1);
      panels[p] = static_cast<const char*>(problem.weight) + panel * problem.tiles() * kPanelBytes;
    }
#pragma unroll 1
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, ring.advance()) {
      ring.wait_until_drained();
      ring.filled().arrive_expecting(ring.kWeightBytes);
#pragma unroll
      for (int p = 0; p < S::kPanels; ++p) {
        copy_bulk(ring.weights() + p * kPanelBytes, panels[p] + tile * kPanelBytes, kPanelBytes, ring.filled(), policy);
      }
    }
  });
}

template <typename S, int kGroup>
__device__ __forceinline__ void produce_activations(const CUtensorMap& x, const Schedule<S>& schedule,
                                                    Ring<S, kGroup> ring) {
  prefetch_tensor_map(x);
  schedule.for_each_patch([&](auto patch) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, ring.advance()) {
      ring.wait_until_drained();
      ring.filled().arrive_expecting(ring.kActivationBytes);
#pragma unroll
      for (int half = 0; half < kTileHalves; ++half) {
        const int input = tile * kTileInputs + half * kHalfInputs;
        copy_box(ring.activations() + half * S::kBoxBytes, x, patch.first_token, input, ring.filled());
      }
    }
  });
}

// A consumer warp. It has one strip in each of its warpgroup's panels.
template <typename T, typename S, int kGroup>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, const Schedule<S>& schedule, Ring<S, kGroup> ring, int warp)
      : problem_(problem), schedule_(schedule), ring_(ring), warp_(warp), lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run() {
    wait_for_previous_kernel();
    schedule_.for_each_patch([&](Patch patch) {
      Sums sums = {};
      accumulate(sums);
      if (schedule_.splits() > 1) {
        add_up_and_store(sums, patch);
      } else {
        store(sums, patch);
      }
    });
  }

 private:
  using Patch = typename Schedule<S>::Patch;
  using Sums = float[S::kWarpStrips][S::kBlocks][4];

  // The place of this warp's strip `s` among the patch's strips.
  __device__ __forceinline__ int strip(int s) const { return s * S::kConsumerWarps + warp_; }

  __device__ __forceinline__ void release(Barrier drained) const {
    if (lane_ == 0) drained.arrive();
  }

  __device__ __forceinline__ void accumulate(Sums& sums) {
    Barrier previous = {};
    pin(sums);
#pragma unroll 1
    for (int tile = schedule_.first_tile; tile < schedule_.end_tile; ++tile, ring_.advance()) {
      ring_.wait_until_filled();
      multiply_tile(sums, [&] {
        if (tile > schedule_.first_tile) release(previous);
      });
      previous = ring_.drained();
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  // Leaves its last chunk running. `previous_tile_done` is called once the last chunk of the call before has ended.
  template <typename Callback>
  __device__ __forceinline__ void multiply_tile(Sums& sums, Callback previous_tile_done) const {
    constexpr int kTileSteps = kTileHalves * kHalfSteps, kGroupSteps = kGroup / kStepInputs;
    const uint64_t boxes = swizzled_operand(ring_.activations());
    SharedAddress strips[S::kWarpStrips];
    Codes codes[S::kWarpStrips][kTileHalves];
    Grid<T> grids[S::kWarpStrips];
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      strips[s] = ring_.weights() + strip(s) * ring_.kStripBytes;
#pragma unroll
      for (int half = 0; half < kTileHalves; ++half) codes[s][half] = load_codes(strips[s], half, lane_);
    }

#pragma unroll
    for (int first = 0; first < kTileSteps; first += S::kChunkSteps) {
      uint32_t a[S::kChunkSteps][S::kWarpStrips][4];
#pragma unroll
      for (int step = first; step < first + S::kChunkSteps; ++step) {
#pragma unroll
        for (int s = 0; s < S::kWarpStrips; ++s) {
          if (step % kGroupSteps == 0) grids[s] = Grid<T>(strips[s], step / kGroupSteps, lane_);
          grids[s].dequantize(a[step - first][s], codes[s][step / kHalfSteps].step[step % kHalfSteps]);
        }
      }
      pin(a);
      wgmma_fence();
#pragma unroll
      for (int step = first; step < first + S::kChunkSteps; ++step) {
        const int offset = step / kHalfSteps * S::kBoxBytes + step % kHalfSteps * kStepInputs * kValueBytes;
#pragma unroll
        for (int s = 0; s < S::kWarpStrips; ++s) wgmma<T>(sums[s], a[step - first][s], advance_operand(boxes, offset));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0) previous_tile_done();
    }
  }

  __device__ __forceinline__ Output<T> output(Patch patch, int s) const {
    return Output<T>(problem_, patch.first_panel * kPanelRows + strip(s) * kStripRows, patch.first_token, lane_);
  }

  __device__ __forceinline__ void store(const Sums& sums, Patch patch) const {
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(patch, s);
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) out.store(block, sums[s][block]);
    }
  }

  __device__ __forceinline__ SharedAddress partial_sums(int s, int block) const {
    return ring_.start() + (strip(s) * S::kBlocks + block) * kSumBlockBytes + lane_ * kVectorBytes;
  }

  // A cluster has one patch only, so the ring is free to hold the partial sums.
  __device__ __forceinline__ void add_up_and_store(const Sums& sums, Patch patch) const {
    sync_threads<S::kConsumerWarps * kWarpSize>();
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) store_partial_sums(partial_sums(s, block), sums[s][block]);
    }
    sync_cluster();

    const int splits = schedule_.splits();
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(patch, s);
      for (int block = (schedule_.split() + strip(s)) % splits; block < S::kBlocks; block += splits) {
        float4 parts[kMaxClusterSize];
        float total[4] = {};
#pragma unroll
        for (int split = 0; split < kMaxClusterSize; ++split) {
          parts[split] = split < splits ? load_from_block(partial_sums(s, block), split) : float4{};
        }
#pragma unroll
        for (const float4& part : parts) add_partial_sums(total, part);
        out.store(block, total);
      }
    }
    meet_cluster();  // a block must outlive the reads of its shared memory
  }

  const Problem& problem_;
  const Schedule<S>& schedule_;
  Ring<S, kGroup> ring_;
  const int warp_, lane_;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, int kGroup>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ CUtensorMap x, int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char wgmma_shared[];
  let_next_kernel_start();
  const Ring<S, kGroup> ring(shared_address(wgmma_shared), stages);
  ring.init_barriers();
  const Schedule<S> schedule(problem);

  // The shuffle tells the compiler that the value is the same in every lane.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kMovesRegisters) shrink_registers<kProducerRegisters>();
    if (warp == S::kConsumerWarps && elect_one()) produce_weights(problem, schedule, ring);
    if (warp == S::kConsumerWarps + 1 && elect_one()) produce_activations(x, schedule, ring);
  } else {
    if constexpr (S::kMovesRegisters) grow_registers<kConsumerRegisters>();
    Consumer<T, S, kGroup>(problem, schedule, ring, warp).run();
  }
#endif
}

template <typename T, typename S>
cudaError_t run(const Launch& launch, const Problem& problem, const CUtensorMap& x, int stages) {
#ifndef AWQ_QUICK
  if (problem.group == 32) return launch.run<wgmma_matmul<T, S, 32>>(problem, x, stages);
  if (problem.group == 64) return launch.run<wgmma_matmul<T, S, 64>>(problem, x, stages);
#endif
  return launch.run<wgmma_matmul<T, S, 128>>(problem, x, stages);
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  CUtensorMap x;
  AWQ_TRY(describe_matrix(&x, problem.x, problem.tokens, problem.inputs, S::kTokens));
  const int ring_bytes = plan.stages * plan.kernel->stage_bytes(problem.group);
  const int shared_bytes = kWgmmaBarrierBytes + std::max(ring_bytes, plan.splits > 1 ? S::kSumBytes : 0);
  const Launch launch(device, dim3(plan.splits, plan.blocks / plan.splits), S::kThreads, shared_bytes, stream, plan.splits);
  return problem.bfloat16 ? run<bfloat16, S>(launch, problem, x, plan.stages)
                          : run<half, S>(launch, problem, x, plan.stages);
}

template <int... kParameters>
Kernel kernel() {
  using S = Shape<kParameters...>;
  return {true, S::kRows, S::kTokens, 1, S::kSumBytes, S::kThreads, launch<S>};
}

}  // namespace

const std::vector<Kernel>& wgmma_kernels() {
  static const std::vector<Kernel> kernels = {
      // tokens, consumer warpgroups, strips a warp
      kernel<8, 1, 1>(), kernel<8, 2, 1>(), kernel<8, 3, 1>(),kernel<8, 4, 1>(),
      kernel<16, 1, 1>(), kernel<16, 2, 1>(), kernel<16, 4, 1>(),
      kernel<32, 1, 1>(), kernel<32, 2, 1>(), kernel<32, 2, 2>(), kernel<32, 4, 1>(),
      kernel<64, 1, 1>(), kernel<64, 2, 1>(), kernel<64, 3, 1>(), kernel<64, 2, 2>(), kernel<64, 4, 1>(),
      kernel<128, 2, 1>(), kernel<128, 3, 1>(), kernel<128, 2, 2>(),
      kernel<160, 2, 2>(), kernel<192, 2, 1>(), kernel<256, 2, 1>(),
  };
  return kernels;
}

}  // namespace awq::gemm
