// The integer matmul on mma.sync, for every card from Turing on. Each of a block's four warps computes a quarter of
// a CTA tile, from a cp.async pipeline with one K tile a stage.
#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/handover.cuh"
#include "gemm/raster.cuh"
#include "integer/operands.cuh"

namespace awq::integer {
namespace {

using namespace gemm;

constexpr int kSideWarps = 2, kWarps = kSideWarps * kSideWarps, kThreads = kWarps * kWarpSize;
constexpr int kWarpSubpanels = 4, kWarpBlocks = 8;
constexpr int kRows = kSideWarps * kWarpSubpanels * kSubpanelRows, kTokens = kSideWarps * kWarpBlocks * kBlockTokens;
constexpr int kPanels = kRows / kPanelRows;
constexpr int kBlocksPerSm = 2;
static_assert(kTokens <= kSpareTokenScales);

// Turing has less shared memory, and copies at once.
AWQ_HOST_DEVICE constexpr int stages_for(int architecture) { return architecture < 80 ? 2 : 3; }

// A stage is one K tile: [token][vector], then [subpanel].
template <typename Format>
struct Stage {
  static constexpr int kTokenVectors = kTileInputs * Format::kBits / 8 / kVectorBytes;
  static constexpr int kTokenBytes = kTokenVectors * kVectorBytes;
  static constexpr int kWeightOffset = kTokens * kTokenBytes, kBytes = kWeightOffset + kPanels * kPanelBytes;
  static_assert(stages_for(75) * kBytes <= sure_shared_bytes(75) && stages_for(80) * kBytes <= sure_shared_bytes(80));

  // Swizzled, so that one vector of eight tokens covers all banks.
  static __device__ __forceinline__ int offset(int token, int vector) {
    return token * kTokenBytes + (vector ^ token % 8 * kTokenVectors / 8) * kVectorBytes;
  }
};

template <typename T, typename Format, int kStages>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, SharedAddress shared, Raster::Place place,
                                   const Segment& segment)
      : problem_(problem), segment_(segment), shared_(shared), first_panel_(place.row_tile * kPanels),
        first_token_(place.token_tile * kTokens) {}

  __device__ __forceinline__ void run() {
    for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(segment_.first_round + ahead);
#pragma unroll 1
    for (int k_tile = segment_.first_round; k_tile < segment_.end_round; ++k_tile) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      copy(k_tile + kStages - 1);
      multiply(stage(k_tile));
    }
    __syncthreads();  // the stages are free for another segment
    const Handover<int, kWarpSubpanels, kWarpBlocks> handover(problem_.scratch, blockIdx.x, warp(), kWarps);
    if (handover.complete(sums_, segment_)) store();
  }

 private:
  using S = Stage<Format>;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int own_subpanel(int s) { return warp() % kSideWarps * kWarpSubpanels + s; }
  static __device__ __forceinline__ int own_token(int block) {
    return (warp() / kSideWarps * kWarpBlocks + block) * kBlockTokens;
  }
  __device__ __forceinline__ SharedAddress stage(int k_tile) const { return shared_ + k_tile % kStages * S::kBytes; }

  // Panels and tokens past the last are left as they are, and so are inputs: their weights' codes are zero.
  __device__ __forceinline__ void copy(int k_tile) const {
    if (k_tile < segment_.end_round) {
      copy_weights(k_tile);
      copy_tokens(k_tile);
    }
    commit_copies();
  }

  __device__ __forceinline__ void copy_weights(int k_tile) const {
    static_assert(kPanels == kWarps);
    const int panel = first_panel_ + warp();
    if (panel >= problem_.panels()) return;
    const char* from =
        static_cast<const char*>(problem_.weight) + (int64_t(panel) * problem_.k_tiles() + k_tile) * kPanelBytes;
    const SharedAddress to = stage(k_tile) + S::kWeightOffset + warp() * kPanelBytes;
#pragma unroll
    for (int first = 0; first < kPanelBytes; first += kWarpSize * kVectorBytes) {
      const int at = first + lane() * kVectorBytes;
      if (at < kPanelBytes) copy_async(to + at, from + at);
    }
  }

  __device__ __forceinline__ void copy_tokens(int k_tile) const {
    const int vector = threadIdx.x % S::kTokenVectors;
    const int row_bytes = problem_.inputs * Format::kBits / 8, byte = k_tile * S::kTokenBytes + vector * kVectorBytes;
    if (byte >= row_bytes) return;
    const char* from = static_cast<const char*>(problem_.x) + int64_t(first_token_) * row_bytes + byte;
#pragma unroll
    for (int first = 0; first < kTokens; first += kThreads / S::kTokenVectors) {
      const int token = first + threadIdx.x / S::kTokenVectors;
      if (first_token_ + token < problem_.tokens)
        copy_async(stage(k_tile) + S::offset(token, vector), from + token * row_bytes);
    }
  }

  // One ldmatrix brings four vectors of a block of tokens, which is the depth of two fragments.
  __device__ __forceinline__ void multiply(SharedAddress stage) {
    constexpr int kChunkVectors = 4, kChunkFragments = 2;
#pragma unroll
    for (int chunk = 0; chunk < S::kTokenVectors / kChunkVectors; ++chunk) {
      uint32_t a[kWarpSubpanels][kChunkFragments][4], b[2 * kChunkFragments];
#pragma unroll
      for (int s = 0; s < kWarpSubpanels; ++s) {
        Codes<kWeightBits> codes;
#pragma unroll
        for (int i = 0; i < kChunkFragments; ++i) {
          const int half = (chunk * kChunkFragments + i) / Format::kHalfFragments, in_half = i % Format::kHalfFragments;
          if (in_half == 0)
            codes = load_codes<kWeightBits>(stage + S::kWeightOffset + own_subpanel(s) * kSubpanelBytes, half, lane());
          Format::unpack(a[s][i], codes, in_half);
        }
      }
#pragma unroll
      for (int block = 0; block < kWarpBlocks; ++block) {
        load_matrices(b, stage + S::offset(own_token(block) + lane() % 8, chunk * kChunkVectors + lane() / 8));
#pragma unroll
        for (int i = 0; i < kChunkFragments; ++i) {
#pragma unroll
          for (int s = 0; s < kWarpSubpanels; ++s) {
            integer_mma<Format::kBits>(sums_[s][block], a[s][i], b[2 * i], b[2 * i + 1]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int s = 0; s < kWarpSubpanels; ++s) {
      const int first_row = first_panel_ * kPanelRows + own_subpanel(s) * kSubpanelRows,
                first_token = first_token_ + own_token(0);
      const RowScales row_scales(problem_, first_row, lane());
      const Epilogue<T> epilogue(problem_, first_row, first_token, lane());
      float values[kWarpBlocks][4];
      row_scales.apply(values, sums_[s], static_cast<const TokenScale*>(problem_.token_scales) + first_token, lane());
      epilogue.store(values);
    }
  }

  const Problem& problem_;
  const Segment& segment_;
  const SharedAddress shared_;
  const int first_panel_, first_token_;
  int sums_[kWarpSubpanels][kWarpBlocks][4] = {};
};

template <typename T, typename Format>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mma_matmul(const __grid_constant__ Problem problem, const __grid_constant__ StreamK work,
               const __grid_constant__ Raster raster) {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(128) char integer_mma_shared[];
  constexpr int kArchitecture = __CUDA_ARCH__ / 10;
  if constexpr (kHasTensorCores<T> && (Format::kBits == 8 || has_int4_tensor_cores(kArchitecture))) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    work.for_each_segment(blockIdx.x, gridDim.x, [&](const Segment& segment) {
      Block<T, Format, stages_for(kArchitecture)>(problem, shared_address(integer_mma_shared),
                                                  raster.place<kTokens>(segment.tile), segment)
          .run();
    });
  }
#endif
}

template <typename Format>
cudaError_t launch_with(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  const Raster raster = Raster::of(problem, kRows, kTokens);
  const int shared_bytes = stages_for(device.code_architecture) * Stage<Format>::kBytes;
  const Launch launch(device, dim3(plan.blocks), kThreads, shared_bytes, stream);
  return with_type(problem.bfloat16, [&](auto type) {
    return launch.run<mma_matmul<decltype(type), Format>>(problem, plan.work, raster);
  });
}

cudaError_t launch(const Problem& problem, const Plan& plan, const Device& device, cudaStream_t stream) {
  if (problem.nibbles && !has_int4_tensor_cores(device.code_architecture)) return cudaErrorInvalidValue;
  return (problem.nibbles ? launch_with<Nibbles> : launch_with<Bytes>)(problem, plan, device, stream);
}

}  // namespace

const Kernel& mma_kernel() {
  static const Kernel kernel = {"mma", kRows, kTokens, kWarps, kBlocksPerSm, launch};
  return kernel;
}

}  // namespace awq::integer
