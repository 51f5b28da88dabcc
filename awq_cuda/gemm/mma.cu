// The W4A16 matmul on mma.sync, for every card from Turing on.
//
// A block computes one patch of y. Its threads copy weights and activations through a ring of stages in shared
// memory. Its warps divide the patch's rows and each stage's inputs, and add up their sums in a fixed order.
#include <algorithm>

#include "common/launch.cuh"
#include "gemm/dequantize.cuh"
#include "gemm/output.cuh"

namespace awq::gemm {
namespace {

template <int kTokens_, int kRowWarps_, int kWarpStrips_, int kInputWarps_, int kStageTiles_>
struct Shape {
  static constexpr int kTokens = kTokens_, kRowWarps = kRowWarps_, kWarpStrips = kWarpStrips_;
  static constexpr int kInputWarps = kInputWarps_, kStageTiles = kStageTiles_;

  static constexpr int kThreads = kRowWarps * kInputWarps * kWarpSize;
  static constexpr int kStrips = kRowWarps * kWarpStrips;
  static constexpr int kRows = kStrips * kStripRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kStageHalves = kStageTiles * kTileHalves;

  // A stage is [half][box], then [tile][strip].
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kWeightOffset = kStageHalves * kBoxBytes;
  static constexpr int kSumBytes = kInputWarps > 1 ? kInputWarps * kStrips * kBlocks * kSumBlockBytes : 0;
};

template <typename T, typename S>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, int stages, SharedAddress shared)
      : problem_(problem), stages_(stages), shared_(shared), strip_bytes_(strip_bytes(problem.group)),
        stage_bytes_(S::kWeightOffset + S::kStageTiles * S::kStrips * strip_bytes_) {
    const int token_patches = ceil_div(problem.tokens, S::kTokens);
    first_token_ = blockIdx.x % token_patches * S::kTokens;
    first_strip_ = blockIdx.x / token_patches * S::kStrips;
  }

  __device__ __forceinline__ void run() {
    const int rounds = ceil_div(problem_.tiles(), S::kStageTiles), lead = stages_ - 1;
    for (int round = 0; round < lead; ++round) copy_weights(round, stage(round));
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int round = 0; round < lead; ++round) {
      copy_activations(round, stage(round));
      commit_copies();
    }

    for (int round = 0, slot = 0, free_slot = lead; round < rounds; ++round) {
      wait_for_copies(lead - 1);
      __syncthreads();
      copy_weights(round + lead, stage(free_slot));
      copy_activations(round + lead, stage(free_slot));
      commit_copies();
#pragma unroll
      for (int i = 0; i < S::kStageHalves / S::kInputWarps; ++i) {
        const int half = i * S::kInputWarps + input_warp();
        if (round * S::kStageTiles + half / kTileHalves < problem_.tiles()) multiply(stage(slot), half);
      }
      free_slot = slot;
      slot = slot == lead ? 0 : slot + 1;
    }

    if constexpr (S::kInputWarps > 1) {
      add_up_and_store();
    } else {
      store();
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int input_warp() { return warp() / S::kRowWarps; }
  static __device__ __forceinline__ int warp_strip(int i) { return warp() % S::kRowWarps * S::kWarpStrips + i; }
  __device__ __forceinline__ SharedAddress stage(int slot) const { return shared_ + slot * stage_bytes_; }

  // Each warp copies whole strips. Past the last panel, the last is read again and its sums are dropped.
  __device__ __forceinline__ void copy_weights(int round, SharedAddress stage) const {
    constexpr int kWarps = S::kThreads / kWarpSize;
    static_assert(S::kStageTiles * S::kStrips % kWarps == 0);
#pragma unroll
    for (int i = 0; i < S::kStageTiles * S::kStrips / kWarps; ++i) {
      const int piece = i * kWarps + warp();
      const int tile = round * S::kStageTiles + piece / S::kStrips, strip = first_strip_ + piece % S::kStrips;
      if (tile >= problem_.tiles()) continue;
      const int panel = min(strip / kPanelStrips, problem_.panels() - 1);
      const int64_t index = (int64_t(panel) * problem_.tiles() + tile) * kPanelStrips + strip % kPanelStrips;
      const char* from = static_cast<const char*>(problem_.weight) + index * strip_bytes_ + lane() * kVectorBytes;
      const SharedAddress to = stage + S::kWeightOffset + piece * strip_bytes_ + lane() * kVectorBytes;
      copy_async(to, from);
      copy_async(to + kHalfCodeBytes, from + kHalfCodeBytes);
      if (kStripCodeBytes + lane() * kVectorBytes < strip_bytes_) copy_async(to + kStripCodeBytes, from + kStripCodeBytes);
    }
  }

  // Tokens past the last are left as they are: they reach only sums that are dropped.
  __device__ __forceinline__ void copy_activations(int round, SharedAddress stage) const {
    constexpr int kBoxVectors = kBoxRowBytes / kVectorBytes, kVectorValues = kVectorBytes / kValueBytes;
    constexpr int kRowVectors = S::kStageHalves * kBoxVectors, kPassTokens = S::kThreads / kRowVectors;
    static_assert(S::kThreads % kRowVectors == 0 && S::kTokens % kPassTokens == 0);
    const int vector = threadIdx.x % kRowVectors;
    const int input = round * S::kStageTiles * kTileInputs + vector * kVectorValues;
    if (input >= problem_.tiles() * kTileInputs) return;
    const bool inside = input < problem_.inputs;
    const T* from = static_cast<const T*>(problem_.x) + int64_t(first_token_) * problem_.inputs + (inside ? input : 0);
    const SharedAddress box = stage + vector / kBoxVectors * S::kBoxBytes;
#pragma unroll
    for (int pass = 0; pass < S::kTokens / kPassTokens; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / kRowVectors;
      if (first_token_ + token < problem_.tokens) {
        copy_async(box + swizzled(token, vector % kBoxVectors), from + int64_t(token) * problem_.inputs, inside);
      }
    }
  }

  static __device__ __forceinline__ int swizzled(int token, int vector) {
    return token * kBoxRowBytes + (vector ^ token % 8) * kVectorBytes;
  }

  // Works through one half in two chunks, as that is the smallest group and what one ldmatrix brings.
  __device__ __forceinline__ void multiply(SharedAddress stage, int half) {
    constexpr int kChunkSteps = 2, kChunkInputs = kChunkSteps * kStepInputs;
    const int group_shift = __ffs(problem_.group) - 1;
    const SharedAddress box = stage + half * S::kBoxBytes;
    SharedAddress strips[S::kWarpStrips];
    Codes codes[S::kWarpStrips];
    Grid<T> grids[S::kWarpStrips];
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      strips[s] = stage + S::kWeightOffset + (half / kTileHalves * S::kStrips + warp_strip(s)) * strip_bytes_;
      codes[s] = load_codes(strips[s], half % kTileHalves, lane());
    }
#pragma unroll
    for (int chunk = 0; chunk < kHalfSteps / kChunkSteps; ++chunk) {
      uint32_t a[S::kWarpStrips][kChunkSteps][4];
#pragma unroll
      for (int s = 0; s < S::kWarpStrips; ++s) {
        if (chunk == 0 || problem_.group == kChunkInputs) {
          const int input = half % kTileHalves * kHalfInputs + chunk * kChunkInputs;
          grids[s] = Grid<T>(strips[s], input >> group_shift, lane());
        }
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          grids[s].dequantize(a[s][step], codes[s].step[chunk * kChunkSteps + step]);
        }
      }
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        uint32_t b[2 * kChunkSteps];
        load_matrices(b, box + block * kBlockTokens * kBoxRowBytes + swizzled(lane() % 8, chunk * 4 + lane() / 8));
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
          for (int s = 0; s < S::kWarpStrips; ++s) mma<T>(sums_[s][block], a[s][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ Output<T> output(int strip) const {
    return Output<T>(problem_, (first_strip_ + strip) * kStripRows, first_token_, lane());
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(warp_strip(s));
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) out.store(block, sums_[s][block]);
    }
  }

  __device__ __forceinline__ SharedAddress partial_sums(int input_warp, int strip, int block) const {
    return shared_ + ((input_warp * S::kStrips + strip) * S::kBlocks + block) * kSumBlockBytes + lane() * kVectorBytes;
  }

  __device__ __forceinline__ void add_up_and_store() const {
    __syncthreads();
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        store_partial_sums(partial_sums(input_warp(), warp_strip(s), block), sums_[s][block]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int s = 0; s < S::kWarpStrips; ++s) {
      const Output<T> out = output(warp_strip(s));
      for (int block = input_warp(); block < S::kBlocks; block += S::kInputWarps) {
        float total[4] = {};
#pragma unroll
        for (int part = 0; part < S::kInputWarps; ++part) {
          add_partial_sums(total, bit_cast<float4>(load_shared_uint4(partial_sums(part, warp_strip(s), block))));
        }
        out.store(block, total);
      }
    }
  }

  const Problem& problem_;
  const int stages_;
  const SharedAddress shared_;
  const int strip_bytes_, stage_bytes_;
  int first_token_, first_strip_;
  float sums_[S::kWarpStrips][S::kBlocks][4] = {};
};

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, 2) mma_matmul(const __grid_constant__ Problem problem, int stages) {
  extern __shared__ __align__(128) char mma_shared[];
  if constexpr (kHasTensorCores<T>) Block<T, S>(problem, stages, shared_address(mma_shared)).run();
}

template <typename S>
cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  const int shared_bytes = std::max(plan.stages * plan.kernel->stage_bytes(problem.group), S::kSumBytes);
  const Launch launch(device, dim3(plan.blocks), S::kThreads, shared_bytes, stream);
  return problem.bfloat16 ? launch.run<mma_matmul<bfloat16, S>>(problem, plan.stages)
                          : launch.run<mma_matmul<half, S>>(problem, plan.stages);
}

template <int... kParameters>
Kernel kernel() {
  using S = Shape<kParameters...>;
  return {false, S::kRows, S::kTokens, S::kStageTiles, S::kSumBytes, S::kThreads, launch<S>};
}

}  // namespace

const std::vector<Kernel>& mma_kernels() {
  static const std::vector<Kernel> kernels = {
      // tokens, warps along the rows, strips a warp, warps along the inputs, tiles a stage
      kernel<8, 1, 2, 8, 4>(),
      kernel<16, 1, 2, 8, 4>(),
      kernel<16, 2, 2, 4, 2>(),
      kernel<32, 1, 2, 4, 2>(),
      kernel<32, 2, 2, 4, 2>(),
      kernel<64, 2, 2, 2, 1>(),
      kernel<64, 4, 2, 2, 1>(),
      kernel<64, 8, 2, 1, 1>(),
  };
  return kernels;
}

}  // namespace awq::gemm
