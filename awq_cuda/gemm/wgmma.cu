// The W4A16 matmul on Hopper for more than a few tokens.
//
// Consumer warpgroups dequantize one half of a tile into registers while the tensor cores multiply the one before.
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

template <int kRows_, int kTokens_>
struct Shape {
  static constexpr int kRows = kRows_, kTokens = kTokens_;
  static constexpr int kBands = kRows / kBandRows, kConsumerWarps = kRows / kStripRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kSumBytes = kRows * kTokens * sizeof(float), kOutputBytes = kRows * kTokens * kValueBytes;
  static constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
  static constexpr int kBlocksPerSm = kTokens <= 64 ? 2 : 1;
  static_assert(kConsumerWarps % kWarpgroupWarps == 0);
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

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

// A consumer warp. It has one strip of each patch, which is a quarter of its warpgroup's wgmma.
template <typename T, typename S, int kGroup>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, const Schedule<S>& schedule, Ring ring, int warp)
      : problem_(problem), schedule_(schedule), ring_(ring), warp_(warp), lane_(threadIdx.x % kWarpSize) {}

  __device__ __forceinline__ void run(const CUtensorMap& y, bool staged_output) {
    wait_for_previous_kernel();
    let_next_kernel_start();  // no sooner, or its blocks would pile up on the SMs that this grid leaves free
    schedule_.for_each_patch([&](auto patch) {
      const int first_row = patch.first_band * kBandRows + warp_ * kStripRows;
      Sums sums = {};
      accumulate(sums);
      const Output<T> output(problem_, first_row, patch.first_token, lane_);
      if (schedule_.count() > 1) {
        add_up_and_store(sums, output);
      } else if (staged_output) {
        stage(sums, output);
        if (leads_warpgroup()) store_box(y, patch.first_token, first_row, output_box());
      } else {
#pragma unroll
        for (int block = 0; block < S::kBlocks; ++block) output.store(block, sums[block]);
      }
    });
    if (staged_output && leads_warpgroup()) wait_for_stored_boxes();
  }

 private:
  using Sums = float[S::kBlocks][4];

  // One half is always running, so a stage is released only once the next one's first half has been started.
  __device__ __forceinline__ void accumulate(Sums& sums) {
    Ring previous = ring_;
    pin(sums);
#pragma unroll 1
    for (int tile = schedule_.first_tile; tile < schedule_.end_tile; ++tile, previous = ring_, ring_.advance()) {
      ring_.wait_until_filled();
      const SharedAddress strip = ring_.weights() + warp_ * strip_bytes(kGroup);
      const Codes codes[kTileHalves] = {load_codes(strip, 0, lane_), load_codes(strip, 1, lane_)};
      Scaling<T> scalings[kTileInputs / kGroup];
#pragma unroll
      for (int group = 0; group < kTileInputs / kGroup; ++group) scalings[group] = Scaling<T>(strip, group, lane_);
#pragma unroll
      for (int half = 0; half < kTileHalves; ++half) {
        uint32_t a[kHalfSteps][4];
#pragma unroll
        for (int step = 0; step < kHalfSteps; ++step) {
          scalings[(half * kHalfInputs + step * kStepInputs) / kGroup].dequantize(a[step], codes[half].step[step]);
        }
        start_half(sums, a, half);
        wgmma_wait<1>();
        if (half == 0 && tile > schedule_.first_tile) previous.release();
      }
    }
    wgmma_wait<0>();
    pin(sums);
    previous.release();
  }

  __device__ __forceinline__ void start_half(Sums& sums, uint32_t (&a)[kHalfSteps][4], int half) const {
    const uint64_t boxes = swizzled_operand(ring_.activations());
    pin(a);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHalfSteps; ++step) {
      wgmma<T>(sums, a[step], advance_operand(boxes, half * S::kBoxBytes + step * kStepInputs * kValueBytes));
    }
    wgmma_commit();
  }

  __device__ __forceinline__ int warpgroup() const { return warp_ / kWarpgroupWarps; }
  __device__ __forceinline__ bool leads_warpgroup() const { return warp_ % kWarpgroupWarps == 0 && lane_ == 0; }
  __device__ __forceinline__ SharedAddress output_box() const { return ring_.spare() + warpgroup() * S::kBoxBytes; }

  // Every SM ends a patch at about the same time, and L2 takes a while over that burst. With the warpgroup's
  // results in a box, the copy engine can wait for it in place of the warps.
  __device__ __forceinline__ void stage(const Sums& sums, const Output<T>& output) const {
    const int byte = (warp_ % kWarpgroupWarps * kStripRows + lane_ / 4 * 2) * kValueBytes;
    if (leads_warpgroup()) wait_for_stored_boxes();
    sync_warps<kWarpgroupWarps>(kFirstWarpgroupBarrier + warpgroup());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const SharedAddress to = output_box() + box_offset(lane_ % 4 * 2 + i, byte / kVectorBytes) + byte % kVectorBytes;
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        store_shared(to + block * kBlockTokens * kBoxRowBytes, output.rounded(sums[block], i));
      }
    }
    publish_to_copy_engine();
    sync_warps<kWarpgroupWarps>(kFirstWarpgroupBarrier + warpgroup());
  }

  // A cluster has one patch only, so the ring is free to hold the partial sums.
  __device__ __forceinline__ void add_up_and_store(const Sums& sums, const Output<T>& output) const {
    const SharedAddress partial_sums = ring_.spare() + warp_ * S::kBlocks * kSumBlockBytes + lane_ * kVectorBytes;
    sync_warps<S::kConsumerWarps>(kConsumerBarrier);
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      store_partial_sums(partial_sums + block * kSumBlockBytes, sums[block]);
    }
    sync_cluster();

    const int splits = schedule_.count();
    for (int block = (schedule_.index() + warp_) % splits; block < S::kBlocks; block += splits) {
      float4 parts[kMaxClusterSize];
      float total[4] = {};
#pragma unroll
      for (int split = 0; split < kMaxClusterSize; ++split) {
        parts[split] = split < splits ? load_from_block(partial_sums + block * kSumBlockBytes, split) : float4{};
      }
#pragma unroll
      for (const float4& part : parts) add_partial_sums(total, part);
      output.store(block, total);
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
  if (warp < S::kConsumerWarps) {
    Consumer<T, S, kGroup>(problem, schedule, ring, warp).run(y, staged_output);
  } else if (warp == S::kConsumerWarps) {
    if (elect_one()) produce_weights<S, kGroup>(problem, schedule, ring);
  } else {
    if (elect_one()) produce_activations(x, schedule, ring);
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

template <int kRows, int kTokens>
Kernel kernel() {
  using S = Shape<kRows, kTokens>;
  return {"wgmma", S::kRows, S::kTokens, S::kConsumerWarps, 1, S::kSumBytes, S::kBlocksPerSm, launch<S>};
}

}  // namespace

const std::vector<Kernel>& wgmma_kernels() {
  static const std::vector<Kernel> kernels = {
      kernel<64, 32>(),   kernel<64, 48>(),   kernel<64, 64>(),  kernel<128, 32>(),
      kernel<128, 48>(),  kernel<128, 64>(),  kernel<128, 96>(), kernel<128, 128>(),
      kernel<128, 160>(), kernel<128, 192>(), kernel<192, 96>(), kernel<192, 128>(),
  };
  return kernels;
}

}  // namespace awq::gemm
