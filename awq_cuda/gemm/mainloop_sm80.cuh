// The mainloop of a W4A16 matmul on mma.sync, for one CTA tile.
//
// All threads fill a multistage cp.async pipeline with weights and activations. The warps divide the CTA tile's panels
// and slice each stage's K, and reduce through shared memory in a fixed order.
//
// Every card from Turing on runs it. Turing has no cp.async, so there the copies are plain loads and stores.
#pragma once

#include "common/launch.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"

namespace awq::gemm {

constexpr int kMmaBlocksPerSm = 2;

template <int kTokens_, int kRowWarps_, int kInputWarps_, int kStageKTiles_>
struct MmaShape {
  static constexpr int kTokens = kTokens_, kRowWarps = kRowWarps_, kInputWarps = kInputWarps_;
  static constexpr int kStageKTiles = kStageKTiles_;

  static constexpr int kWarps = kRowWarps * kInputWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kSubpanels = kRowWarps * kSubpanelsPerPanel;
  static constexpr int kRows = kSubpanels * kSubpanelRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kStageHalves = kStageKTiles * kTileHalves;

  // A stage is an x tile for each half, then the weights as [k_tile][subpanel].
  static constexpr int kXTileBytes = kTokens * kSwizzleBytes;
  static constexpr int kWeightOffset = kStageHalves * kXTileBytes;
  static constexpr int kSumBytes = kInputWarps * kSubpanels * kBlocks * kSumBlockBytes;

  static_assert(kSumBytes <= kTuringSharedBytes);

  static constexpr int least_shared_bytes(Packing packing) {
    return kMinStages * (kWeightOffset + kStageKTiles * kSubpanels * packing.subpanel_bytes());
  }
};

// Wide codes don't leave every shape room on every card. This one is the last resort.
using SmallestMmaShape = MmaShape<8, 1, 8, 4>;
static_assert(SmallestMmaShape::least_shared_bytes({kMaxBits, kMinGroup}) <= kTuringSharedBytes);

template <typename T, typename S, typename P>
class MmaBlock {
 public:
  __device__ __forceinline__ MmaBlock(const Problem& problem, int first_panel, int first_token, int stages,
                                      SharedAddress shared)
      : problem_(problem), first_panel_(first_panel), first_token_(first_token), stages_(stages), shared_(shared),
        k_tiles_(problem.k_tiles()), subpanel_bytes_(packing().subpanel_bytes()),
        stage_bytes_(S::kWeightOffset + S::kStageKTiles * S::kSubpanels * subpanel_bytes_) {}

  // `epilogue_at(first_row)` gives what stores a subpanel's sums.
  template <typename EpilogueAt>
  __device__ __forceinline__ void run(EpilogueAt epilogue_at) {
    const int rounds = ceil_div(k_tiles_, S::kStageKTiles), lead = stages_ - 1;
    for (int round = 0; round < lead; ++round) copy_weights(round, stage(round));
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int round = 0; round < lead; ++round) {
      copy_activations(round, stage(round));
      commit_copies();
    }

    for (int round = 0, read_stage = 0, write_stage = lead; round < rounds; ++round) {
      wait_for_oldest_stage();
      __syncthreads();
      copy_weights(round + lead, stage(write_stage));
      copy_activations(round + lead, stage(write_stage));
      commit_copies();
#pragma unroll
      for (int i = 0; i < S::kStageHalves / S::kInputWarps; ++i) {
        const int half = i * S::kInputWarps + input_warp();
        if (round * S::kStageKTiles + half / kTileHalves < k_tiles_) multiply(stage(read_stage), half);
      }
      write_stage = read_stage;
      read_stage = read_stage == lead ? 0 : read_stage + 1;
    }
    reduce_and_store(epilogue_at);
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int input_warp() { return warp() / S::kRowWarps; }
  static __device__ __forceinline__ int warp_subpanel(int i) { return warp() % S::kRowWarps * kSubpanelsPerPanel + i; }
  __device__ __forceinline__ Packing packing() const { return P::of(problem_); }
  __device__ __forceinline__ SharedAddress stage(int index) const { return shared_ + index * stage_bytes_; }

  __device__ __forceinline__ void wait_for_oldest_stage() const {
    static_assert(kMinStages == 2 && kMaxMmaStages == 4);
    if (stages_ == 2) wait_for_copies<0>();
    if (stages_ == 3) wait_for_copies<1>();
    if (stages_ == 4) wait_for_copies<2>();
  }

  // Each warp copies whole panels' K tiles. Panels past the last are left as they are: they reach only dropped sums.
  __device__ __forceinline__ void copy_weights(int round, SharedAddress stage) const {
    constexpr int kPieces = S::kStageKTiles * S::kRowWarps;
    constexpr int kPassBytes = kWarpSize * kVectorBytes;
    constexpr int kMostPasses =
        ceil_div(Packing{P::kBits == kAny ? kMaxBits : P::kBits, kMinGroup}.panel_bytes(), kPassBytes);
    constexpr int kFullPasses = kSubpanelsPerPanel * Packing{P::kBits, kMinGroup}.code_bytes() / kPassBytes;
    const int bytes = kSubpanelsPerPanel * subpanel_bytes_;
#pragma unroll
    for (int first = 0; first < kPieces; first += S::kWarps) {
      const int piece = first + warp();
      const int k_tile = round * S::kStageKTiles + piece / S::kRowWarps, panel = first_panel_ + piece % S::kRowWarps;
      if (piece >= kPieces || k_tile >= k_tiles_ || panel >= problem_.panels()) continue;
      const int64_t offset = (int64_t(panel) * k_tiles_ + k_tile) * bytes + lane() * kVectorBytes;
      const char* from = static_cast<const char*>(problem_.weight) + offset;
      const SharedAddress to = stage + S::kWeightOffset + piece * bytes + lane() * kVectorBytes;
#pragma unroll
      for (int pass = 0; pass < kMostPasses; ++pass) {
        const bool inside = pass < kFullPasses || pass * kPassBytes + lane() * kVectorBytes < bytes;
        if (inside) copy_async(to + pass * kPassBytes, from + pass * kPassBytes);
      }
    }
  }

  // Tokens past the last are left as they are: they reach only sums that are dropped.
  __device__ __forceinline__ void copy_activations(int round, SharedAddress stage) const {
    constexpr int kSwizzleVectors = kSwizzleBytes / kVectorBytes;
    constexpr int kRowVectors = S::kStageHalves * kSwizzleVectors, kPassTokens = S::kThreads / kRowVectors;
    static_assert(S::kThreads % kRowVectors == 0 && S::kTokens % kPassTokens == 0);
    const int vector = threadIdx.x % kRowVectors;
    const int input = round * S::kStageKTiles * kTileInputs + vector * kVectorValues;
    if (input >= k_tiles_ * kTileInputs) return;
    const bool inside = input < problem_.inputs;
    const T* from = static_cast<const T*>(problem_.x) + int64_t(first_token_) * problem_.inputs + (inside ? input : 0);
    const SharedAddress x_tile = stage + vector / kSwizzleVectors * S::kXTileBytes;
#pragma unroll
    for (int pass = 0; pass < S::kTokens / kPassTokens; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / kRowVectors;
      if (first_token_ + token < problem_.tokens) {
        copy_async(x_tile + swizzled_offset(token, vector % kSwizzleVectors), from + int64_t(token) * problem_.inputs,
                   inside);
      }
    }
  }

  __device__ __forceinline__ void multiply(SharedAddress stage, int half) {
    const SharedAddress x_tile = stage + half * S::kXTileBytes;
    const int first_subpanel = half / kTileHalves * S::kSubpanels + warp_subpanel(0);
    uint32_t a[kSubpanelsPerPanel][kHalfSteps][4];
    const SharedAddress weights = stage + S::kWeightOffset + first_subpanel * subpanel_bytes_;
    dequantize_half<T, P::kBits>(a, packing(), weights, half % kTileHalves, lane(), [&](int first) {
      static_assert(kChunkSteps == kMatrixSteps);
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        uint32_t b[2 * kMatrixSteps];
        load_activations(b, x_tile, block, first, lane());
#pragma unroll
        for (int step = 0; step < kMatrixSteps; ++step) {
#pragma unroll
          for (int s = 0; s < kSubpanelsPerPanel; ++s)
            mma<T>(sums_[s][block], a[s][first + step], b[2 * step], b[2 * step + 1]);
        }
      }
    });
  }

  __device__ __forceinline__ SharedAddress partial_sums(int input_warp, int subpanel, int block) const {
    return shared_ + ((input_warp * S::kSubpanels + subpanel) * S::kBlocks + block) * kSumBlockBytes +
           lane() * kVectorBytes;
  }

  template <typename EpilogueAt>
  __device__ __forceinline__ void reduce_and_store(EpilogueAt epilogue_at) const {
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        store_partial_sums(partial_sums(input_warp(), warp_subpanel(s), block), sums_[s][block]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kSubpanelsPerPanel; ++s) {
      const auto out = epilogue_at(first_panel_ * kPanelRows + warp_subpanel(s) * kSubpanelRows);
      for (int block = input_warp(); block < S::kBlocks; block += S::kInputWarps) {
        float total[4] = {};
#pragma unroll
        for (int part = 0; part < S::kInputWarps; ++part) {
          add_partial_sums(total, load_partial_sums(partial_sums(part, warp_subpanel(s), block)));
        }
        out.store(block, total);
      }
    }
  }

  const Problem& problem_;
  const int first_panel_, first_token_, stages_;
  const SharedAddress shared_;
  const int k_tiles_, subpanel_bytes_, stage_bytes_;
  float sums_[kSubpanelsPerPanel][S::kBlocks][4] = {};
};

}  // namespace awq::gemm
