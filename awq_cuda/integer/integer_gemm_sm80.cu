// The integer matmul on mma.sync, for every card from Turing on. A block computes one CTA tile, and each of its four
// warps a quarter of that, from a cp.async pipeline with one K tile a stage.
#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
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
  __device__ __forceinline__ Block(const Problem& problem, SharedAddress shared)
      : problem_(problem), shared_(shared), first_panel_(blockIdx.x / ceil_div(problem.tokens, kTokens) * kPanels),
        first_token_(blockIdx.x % ceil_div(problem.tokens, kTokens) * kTokens) {}

  __device__ __forceinline__ void run() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int k_tile = 0; k_tile < kStages - 1; ++k_tile) copy(k_tile);
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles(); ++k_tile) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      copy(k_tile + kStages - 1);
      multiply(stage(k_tile));
    }
    store();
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
    if (k_tile < problem_.k_tiles()) {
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
#pragma unroll
      for (int block = 0; block < kWarpBlocks; ++block) epilogue.store(block, values[block]);
    }
  }

  const Problem& problem_;
  const SharedAddress shared_;
  const int first_panel_, first_token_;
  int sums_[kWarpSubpanels][kWarpBlocks][4] = {};
};

template <typename T, typename Format>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) mma_matmul(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(128) char integer_mma_shared[];
  constexpr int kArchitecture = __CUDA_ARCH__ / 10;
  if constexpr (kHasTensorCores<T> && (Format::kBits == 8 || has_int4_tensor_cores(kArchitecture))) {
    Block<T, Format, stages_for(kArchitecture)>(problem, shared_address(integer_mma_shared)).run();
  }
#endif
}

template <typename Format>
cudaError_t launch_with(const Problem& problem, const Device& device, cudaStream_t stream) {
  const int64_t cta_tiles = int64_t(ceil_div(problem.outputs, kRows)) * ceil_div(problem.tokens, kTokens);
  const int shared_bytes = stages_for(device.code_architecture) * Stage<Format>::kBytes;
  const Launch launch(device, line_of(cta_tiles), kThreads, shared_bytes, stream);
  return with_type(problem.bfloat16,
                   [&](auto type) { return launch.run<mma_matmul<decltype(type), Format>>(problem); });
}

cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  return (problem.nibbles ? launch_with<Nibbles> : launch_with<Bytes>)(problem, device, stream);
}

}  // namespace

const Kernel& mma_kernel() {
  static const Kernel kernel = {"mma", kRows, kTokens, launch};
  return kernel;
}

}  // namespace awq::integer
