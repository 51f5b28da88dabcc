// The W4A16 matmul on Hopper for more than a few tokens.
//
// Consumer warpgroups dequantize one chunk of weights into registers while the tensor cores multiply the one before.
// With many patches of y, each block works through several. With few, the blocks of a cluster divide one patch's
// inputs and add up their sums through each other's shared memory: in a fixed order, and with no workspace.
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/operands.cuh"
#include "gemm/output.cuh"
#include "gemm/ring.cuh"

namespace awq::gemm {
namespace {

template <int kTokens_, int kWarpgroups_, int kWarpStrips_>
struct Shape {
  static constexpr int kTokens = kTokens_, kWarpgroups = kWarpgroups_, kWarpStrips = kWarpStrips_;

  static constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kRows = kConsumerWarps * kWarpStrips * kStripRows;
  static constexpr int kBands = kRows / kBandRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kSumBytes = kRows * kTokens * sizeof(float), kOutputBytes = kRows * kTokens * kValueBytes;
  static constexpr int kChunkSteps = kHalfSteps / kWarpStrips;

  // The largest patches need the producers' registers too, and only a whole warpgroup can hand those over.
  static constexpr int kSumRegisters = kWarpStrips * kBlocks * 4;
  static constexpr bool kMovesRegisters = kSumRegisters > 96;
  static_assert(!kMovesRegisters || kWarpgroups == 2);

  static constexpr int kThreads = (kConsumerWarps + (kMovesRegisters ? kWarpgroupWarps : kProducerWarps)) * kWarpSize;
  static constexpr int kBlocksPerSm = kSumRegisters <= 32 && kRows <= 128 ? 2 : 1;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kConsumerBarrier = 1, kFirstWarpgroupBarrier = 2;

// The patches of this block.
template <typename S>
struct Schedule : InputSplit {
  struct Patch {
    int first_band, first_token;
  };

  __device__ __forceinline__ explicit Schedule(const Problem& problem)
      : InputSplit(problem), row_patches(ceil_div(problem.outputs, S::kRows)),
        token_patches(ceil_div(problem.tokens, S::kTokens)) {}

  // Patches go through all rows for one run of tokens at a time, so that those tokens stay in L2.
  template <typename Visit>
  __device__ __forceinline__ void for_each_patch(Visit visit) const {
    constexpr int kRunTokens = 1024, kRunPatches = kRunTokens / S::kTokens;
    for (int index = blockIdx.y; index < row_patches * token_patches; index += gridDim.y) {
      const int run_start = index / (kRunPatches * row_patches) * kRunPatches;
      const int run_length = min(kRunPatches, token_patches - run_start), in_run = index - run_start * row_patches;
      visit(Patch{in_run / run_length * S::kBands, (run_start + in_run % run_length) * S::kTokens});
    }
  }

  int row_patches, token_patches;
};

template <typename S, int kGroup>
__device__ __forceinline__ void produce_weights(const Problem& problem, const Schedule<S>& schedule, Ring ring) {
  constexpr int kBytes = band_bytes(kGroup);
  const uint64_t policy = cache_policy(schedule.token_patches == 1);
  const int64_t band_stride = int64_t(problem.tiles()) * kBytes;
  schedule.for_each_patch([&](auto patch) {
    // Bands past the last are left as they are: they reach only sums that are dropped.
    const int bands = min(S::kBands, problem.bands() - patch.first_band);
    const char* first_band = static_cast<const char*>(problem.weight) + patch.first_band * band_stride;
#pragma unroll 1
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, ring.advance()) {
      ring.start_filling(bands * kBytes);
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        const char* from = first_band + band * band_stride + tile * kBytes;
        if (band < bands) copy_bulk(ring.weights() + band * kBytes, from, kBytes, ring.filled(), policy);
      }
    }
  });
}

template <typename S>
__device__ __forceinline__ void produce_activations(const CUtensorMap& x, const Schedule<S>& schedule, Ring ring) {
  prefetch_tensor_map(x);
  schedule.for_each_patch([&](auto patch) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int tile = schedule.first_tile; tile < schedule.end_tile; ++tile, ring.advance()) {
      fill_activations<S::kTokens>(ring, x, patch.first_token, tile, 1);
    }
  });
}

// A consumer warp. Each of its strips is a quarter of one wgmma's rows.
template <typename T, typename S, int kGroup>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, const Schedule<S>& schedule, Ring ring, int warp)
      : problem_(problem), schedule_(schedule), ring_(ring), warp_(warp), lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run(const CUtensorMap& y, bool staged_output) {
    wait_for_previous_kernel();
    let_next_kernel_start();  // no sooner, or its blocks would pile up on the SMs that this grid leaves free
    schedule_.for_each_patch([&](Patch patch) {
      Sums sums = {};
      accumulate(sums);
      if (schedule_.count() > 1) {
        add_up_and_store(sums, patch);
      } else if (staged_output) {
        stage_and_store(sums, patch, y);
      } else {
        store(sums, patch);
      }
    });
    if (staged_output && leads_warpgroup()) wait_for_stored_boxes();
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
    constexpr int kGroupSteps = kGroup / kStepInputs;
    const uint64_t boxes = swizzled_operand(ring_.activations());
    SharedAddress strips[S::kWarpStrips];
    Codes codes[S::kWarpStrips][kTileHalves];
    Grid<T> grids[S::kWarpStrips];
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      strips[s] = ring_.weights() + strip(s) * strip_bytes(kGroup);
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

  __device__ __forceinline__ int first_row(Patch patch, int s) const {
    return patch.first_band * kBandRows + strip(s) * kStripRows;
  }

  __device__ __forceinline__ Output<T> output(Patch patch, int s) const {
    return Output<T>(problem_, first_row(patch, s), patch.first_token, lane_);
  }

  __device__ __forceinline__ void store(const Sums& sums, Patch patch) const {
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(patch, s);
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) out.store(block, sums[s][block]);
    }
  }

  __device__ __forceinline__ bool leads_warpgroup() const { return warp_ % kWarpgroupWarps == 0 && lane_ == 0; }

  // Every SM ends a patch at about the same time, and L2 takes a while over that burst. The copy engine can wait
  // for it in place of the warps. Each wgmma's rows make one box.
  __device__ __forceinline__ void stage_and_store(const Sums& sums, Patch patch, const CUtensorMap& y) const {
    const int warpgroup = warp_ / kWarpgroupWarps;
    const int byte = (warp_ % kWarpgroupWarps * kStripRows + lane_ / 4 * 2) * kValueBytes;
    const auto box = [&](int s) { return ring_.spare() + strip(s) / kWarpgroupWarps * S::kBoxBytes; };
    if (leads_warpgroup()) wait_for_stored_boxes();
    sync_warps<kWarpgroupWarps>(kFirstWarpgroupBarrier + warpgroup);
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(patch, s);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const SharedAddress to = box(s) + box_offset(lane_ % 4 * 2 + i, byte / kVectorBytes) + byte % kVectorBytes;
#pragma unroll
        for (int block = 0; block < S::kBlocks; ++block) {
          store_shared(to + block * kBlockTokens * kBoxRowBytes, out.rounded(sums[s][block], i));
        }
      }
    }
    publish_to_copy_engine();
    sync_warps<kWarpgroupWarps>(kFirstWarpgroupBarrier + warpgroup);
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      if (leads_warpgroup()) store_box(y, patch.first_token, first_row(patch, s), box(s));
    }
  }

  __device__ __forceinline__ SharedAddress partial_sums(int s, int block) const {
    return ring_.spare() + (strip(s) * S::kBlocks + block) * kSumBlockBytes + lane_ * kVectorBytes;
  }

  // A cluster has one patch only, so the ring is free to hold the partial sums.
  __device__ __forceinline__ void add_up_and_store(const Sums& sums, Patch patch) const {
    sync_warps<S::kConsumerWarps>(kConsumerBarrier);
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) store_partial_sums(partial_sums(s, block), sums[s][block]);
    }
    sync_cluster();

    const int splits = schedule_.count();
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(patch, s);
      for (int block = (schedule_.index() + strip(s)) % splits; block < S::kBlocks; block += splits) {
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
  Ring ring_;
  const int warp_, lane_;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S, int kGroup>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
wgmma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ CUtensorMap x,
             const __grid_constant__ CUtensorMap y, int stages, bool staged_output) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char wgmma_shared[];
  const Ring ring(shared_address(wgmma_shared), staged_output ? S::kOutputBytes : 0, stages, kTileHalves * S::kBoxBytes,
                  S::kBands * band_bytes(kGroup));
  ring.init_barriers(S::kConsumerWarps);
  __syncthreads();
  const Schedule<S> schedule(problem);

  const int warp = uniform_warp_index();
  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kMovesRegisters) shrink_registers<kProducerRegisters>();
    if (warp == S::kConsumerWarps && elect_one()) produce_weights<S, kGroup>(problem, schedule, ring);
    if (warp == S::kConsumerWarps + 1 && elect_one()) produce_activations(x, schedule, ring);
  } else {
    if constexpr (S::kMovesRegisters) grow_registers<kConsumerRegisters>();
    Consumer<T, S, kGroup>(problem, schedule, ring, warp).run(y, staged_output);
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  CUtensorMap x, y = {};
  AWQ_TRY(describe_matrix(&x, problem.x, problem.tokens, problem.inputs, S::kTokens));
  if (plan.staged_output) AWQ_TRY(describe_matrix(&y, problem.y, problem.tokens, problem.outputs, S::kTokens));
  const Launch launch(device, dim3(plan.splits, plan.clusters), S::kThreads, plan.shared_bytes, stream, plan.splits);
  return with_type_and_group(problem, [&](auto type, auto group) {
    constexpr auto kKernel = wgmma_matmul<decltype(type), S, decltype(group)::value>;
    return launch.run<kKernel>(problem, x, y, plan.stages, plan.staged_output);
  });
}

template <int... kParameters>
Kernel kernel() {
  using S = Shape<kParameters...>;
  return {"wgmma", S::kRows, S::kTokens, S::kConsumerWarps, 1, S::kSumBytes, S::kBlocksPerSm, launch<S>};
}

}  // namespace

const std::vector<Kernel>& wgmma_kernels() {
  static const std::vector<Kernel> kernels = {
      // tokens, consumer warpgroups, strips a warp
      kernel<32, 1, 1>(),  kernel<32, 2, 1>(),
      kernel<48, 1, 1>(),  kernel<48, 2, 1>(),
      kernel<64, 1, 1>(),  kernel<64, 2, 1>(),
      kernel<96, 2, 1>(),  kernel<96, 3, 1>(),
      kernel<128, 2, 1>(), kernel<128, 3, 1>(), kernel<128, 2, 2>(),
      kernel<160, 2, 1>(), kernel<192, 2, 1>(), kernel<256, 2, 1>(),
  };
  return kernels;
}

}  // namespace awq::gemm
