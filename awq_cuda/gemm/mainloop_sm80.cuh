// The mainloop of a W4A16 matmul on mma.sync, for one segment of a CTA tile. shape_sm80.h says how warps divide it.
//
// All threads fill a multistage cp.async pipeline with weights and activations. Warps that have divided the inputs add
// up their sums through shared memory, in a fixed order.
//
// Turing has no cp.async, so there the copies are plain loads and stores.
#pragma once

#include "common/launch.cuh"
#include "gemm/dispatch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/handover.cuh"
#include "gemm/mainloop_decode.cuh"
#include "gemm/shape_sm80.h"

namespace awq::gemm {

// What a kernel needs of its plan.
struct MmaLayout {
  explicit MmaLayout(const Plan& plan) : stages(plan.stages), stage_k_tiles(plan.stage_k_tiles), panel_bits(0) {
    while (kPanelRows << panel_bits < plan.rows) ++panel_bits;
  }

  __device__ __forceinline__ int panels() const { return 1 << panel_bits; }

  int stages, stage_k_tiles;
  int panel_bits;  // a CTA tile has 2^this panels
};

// Calls `function` with the plan's tokens as a constant.
template <int kIndex = 0, typename Function>
cudaError_t with_mma_tokens(const Plan& plan, Function function) {
  if constexpr (kIndex + 1 < std::size(kMmaTokens)) {
    if (plan.kernel->tokens != kMmaTokens[kIndex]) return with_mma_tokens<kIndex + 1>(plan, function);
  }
  return function(std::integral_constant<int, kMmaTokens[kIndex]>{});
}

// One thread's part in filling the stages, round after round. Panels and tokens past the last are left as they are:
// they reach only sums that are dropped.
//
// With two warps to a scheduler, little hides the loop's own arithmetic. So all that can be is worked out ahead, and
// passed through `uniform`, which keeps the compiler from working it out again in each round.
template <int kTokens, typename P>
class MmaProducer {
 public:
  __device__ __forceinline__ MmaProducer(const Problem& problem, const MmaLayout& layout, int first_panel,
                                         int first_token, int first_k_tile, int k_tiles)
      : problem_(problem), step_(uniform(layout.stage_k_tiles)), k_tiles_left_(k_tiles),
        inputs_left_(problem.inputs - first_k_tile * kTileInputs - own_input()),
        tokens_left_(min(problem.tokens - first_token, kTokens) - own_token()) {
    const int panel = first_panel + (warp() & (layout.panels() - 1)), own_k_tile = warp() >> layout.panel_bits;
    own_k_tile_ = uniform(panel < problem.panels() ? own_k_tile : k_tiles);
    piece_offset_ = uniform(step_ * kTileHalves * kXTileBytes + warp() * panel_bytes()) + lane() * kVectorBytes;
    x_offset_ = own_half() * kXTileBytes + swizzled_offset(own_token(), threadIdx.x % kHalfVectors);
    weight_ = static_cast<const char*>(problem.weight) + lane() * kVectorBytes +
              (int64_t(panel) * problem.k_tiles() + first_k_tile + own_k_tile) * panel_bytes();
    x_ = static_cast<const uint16_t*>(problem.x) + int64_t(first_token + own_token()) * problem.inputs +
         first_k_tile * kTileInputs + own_input();
  }

  // Brings the weights of the first rounds as far as L2, which needn't wait for the previous kernel.
  __device__ __forceinline__ void prefetch(int rounds) const {
    if (const int ahead = lane() * step_; lane() < rounds && own_k_tile_ + ahead < k_tiles_left_) {
      prefetch_bulk(weight_ - lane() * kVectorBytes + ahead * panel_bytes(), panel_bytes());
    }
  }

  __device__ __forceinline__ void fill(SharedAddress stage) {
    copy_piece(stage + piece_offset_);
    copy_activations(stage + x_offset_);
    commit_copies();
    k_tiles_left_ -= step_, inputs_left_ -= step_ * kTileInputs;
    weight_ += step_ * panel_bytes(), x_ += step_ * kTileInputs;
  }

 private:
  static constexpr int kXTileBytes = MmaShape{kTokens}.x_tile_bytes();
  // Eight threads copy a token's half. A pass of all threads covers 32 tokens, or several halves of fewer.
  static constexpr int kHalfVectors = kSwizzleBytes / kVectorBytes, kPassRows = kMmaThreads / kHalfVectors;
  static constexpr int kPassTokens = kTokens < kPassRows ? kTokens : kPassRows, kPassHalves = kPassRows / kPassTokens;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int own_token() { return threadIdx.x / kHalfVectors % kPassTokens; }
  static __device__ __forceinline__ int own_half() {
    return kPassHalves > 1 ? threadIdx.x / kHalfVectors / kPassTokens : 0;
  }
  static __device__ __forceinline__ int own_input() {
    return own_half() * kHalfInputs + threadIdx.x % kHalfVectors * kVectorValues;
  }
  __device__ __forceinline__ int panel_bytes() const { return P::of(problem_).panel_bytes(); }

  __device__ __forceinline__ void copy_piece(SharedAddress to) const {
    constexpr int kPassBytes = kWarpSize * kVectorBytes;
    constexpr Packing kLargest = {P::kBits == kAny ? kMaxBits : P::kBits, P::kGroup == kAny ? kMinGroup : P::kGroup};
    constexpr int kFullPasses = kSubpanelsPerPanel * Packing{P::kBits, kMinGroup}.code_bytes() / kPassBytes;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kLargest.panel_bytes(), kPassBytes); ++pass) {
      const bool inside = pass < kFullPasses || pass * kPassBytes + lane() * kVectorBytes < panel_bytes();
      copy_async_if(inside && own_k_tile_ < k_tiles_left_, to + pass * kPassBytes, weight_ + pass * kPassBytes);
    }
  }

  // Inputs past the last become zeros, since whatever the stage held may be a NaN.
  __device__ __forceinline__ void copy_activations(SharedAddress to) const {
    constexpr int kMostHalves = MmaShape{kTokens}.most_k_tiles() * kTileHalves;
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) {
      const int k_tiles = token < tokens_left_ ? min(step_, k_tiles_left_) - own_half() / kTileHalves : 0;
      const uint16_t* const from = x_ + token * problem_.inputs;
#pragma unroll
      for (int half = 0; half < kMostHalves; half += kPassHalves) {
        copy_async_if(half / kTileHalves < k_tiles, to + half * kXTileBytes + token * kSwizzleBytes,
                      from + half * kHalfInputs, half * kHalfInputs < inputs_left_);
      }
    }
  }

  const Problem& problem_;
  const int step_;                  // K tiles in a round
  int k_tiles_left_, inputs_left_;  // of the segment, and of this thread's row of x
  const int tokens_left_;
  int own_k_tile_, piece_offset_, x_offset_;  // within a stage
  const char* weight_;
  const uint16_t* x_;
};

template <typename T, int kTokens, typename P>
class MmaBlock {
 public:
  __device__ __forceinline__ MmaBlock(const Problem& problem, const MmaLayout& layout, SharedAddress shared)
      : problem_(problem), layout_(layout), shared_(shared) {}

  // `epilogue_at(first_row, first_token)` gives what stores a subpanel's sums.
  template <typename EpilogueAt>
  __device__ __forceinline__ void run(int first_panel, int first_token, const Segment& segment,
                                      EpilogueAt epilogue_at) {
    multiply_rounds(first_panel, first_token, segment);
    finish(segment, [&](int subpanel, int block) {
      return epilogue_at((first_panel + panel()) * kPanelRows + subpanel * kSubpanelRows,
                         first_token + block * kBlockTokens);
    });
  }

 private:
  static constexpr int kBlocks = MmaShape{kTokens}.blocks(), kXTileBytes = MmaShape{kTokens}.x_tile_bytes();
  static constexpr int kMostKTiles = MmaShape{kTokens}.most_k_tiles();

#ifdef __CUDA_ARCH__
  static constexpr bool kMayHaveOneStage = least_mma_stages(__CUDA_ARCH__ / 10) == 1;
#else
  static constexpr bool kMayHaveOneStage = true;
#endif

  // Warps are numbered [K slice][panel], where the slice is a warp's K tile within a round.
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  __device__ __forceinline__ int panel() const { return warp() & (layout_.panels() - 1); }
  __device__ __forceinline__ int k_slice() const { return kMostKTiles > 1 ? warp() >> layout_.panel_bits : 0; }

  __device__ __forceinline__ void multiply_rounds(int first_panel, int first_token, const Segment& segment) {
    const Packing packing = P::of(problem_);
    const int step = uniform(layout_.stage_k_tiles), stages = uniform(layout_.stages);
    const int stage_bytes = uniform(MmaShape{kTokens}.stage_bytes(step, packing));
    const int first_k_tile = segment.first_round * step;
    const int k_tiles = min(segment.end_round * step, problem_.k_tiles()) - first_k_tile;
    MmaProducer<kTokens, P> producer(problem_, layout_, first_panel, first_token, first_k_tile, k_tiles);
    producer.prefetch(stages);
    wait_for_previous_kernel();
    let_next_kernel_start();
    __syncthreads();  // an earlier segment has left the stages
    SharedAddress free_stage = shared_;
#pragma unroll 1
    for (int stage = 1; stage < stages; ++stage, free_stage += stage_bytes) producer.fill(free_stage);

    const int own_k_tile = uniform(k_slice()), x_offset = uniform(k_slice() * kTileHalves * kXTileBytes);
    const int piece_offset = uniform(step * kTileHalves * kXTileBytes + warp() * packing.panel_bytes());
    // Two warps share a scheduler. One copies before it multiplies and the other after, so the tensor core stays busy.
    constexpr bool kIsAlone = MmaShape{kTokens}.blocks_per_sm() == 1;
    const bool copies_late = kIsAlone && uniform(stages > 2 && warp() >= kMmaWarps / 2);
    const SharedAddress last_stage = free_stage;
    SharedAddress stage = shared_;
#pragma unroll 1
    for (int k_tiles_left = k_tiles; k_tiles_left > 0; k_tiles_left -= step) {
      wait_for_oldest_stage(stages);
      __syncthreads();
      if (!copies_late) producer.fill(free_stage);
      if (kMayHaveOneStage && stages == 1) __syncthreads();
      if (kMostKTiles == 1 || own_k_tile < k_tiles_left) multiply(stage + piece_offset, stage + x_offset);
      if (copies_late) producer.fill(free_stage);
      free_stage = stage;
      stage = stage == last_stage ? shared_ : stage + stage_bytes;
    }
  }

  static __device__ __forceinline__ void wait_for_oldest_stage(int stages) {
    static_assert(kMaxMmaStages == 4);
    wait_for_copies<2>();
    if (stages < 4) wait_for_copies<1>();
    if (stages < 3) wait_for_copies<0>();
  }

  // Scales go on the sums where registers hold those twice, and otherwise on the weights.
  __device__ __forceinline__ void multiply(SharedAddress piece, SharedAddress x_tiles) {
    if constexpr (kTokens <= 64 && P::kGroup != kAny) {
      multiply_panel<T, P>(sums_, piece, x_tiles, lane());
    } else {
#pragma unroll
      for (int half = 0; half < kTileHalves; ++half) multiply_half(piece, x_tiles + half * kXTileBytes, half);
    }
  }

  __device__ __forceinline__ void multiply_half(SharedAddress piece, SharedAddress x_tile, int half) {
    uint32_t a[kSubpanelsPerPanel][kHalfSteps][4];
    dequantize_half<T, P::kBits>(a, P::of(problem_), piece, half, lane(), [&](int first) {
      static_assert(kChunkSteps == kMatrixSteps);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t b[2 * kMatrixSteps];
        load_activations(b, x_tile, block, first, lane());
#pragma unroll
        for (int i = 0; i < kMatrixSteps * kSubpanelsPerPanel; ++i) {
          const int step = i / kSubpanelsPerPanel, s = i % kSubpanelsPerPanel;
          mma<T>(sums_[s][block], a[s][first + step], b[2 * step], b[2 * step + 1]);
        }
      }
    });
  }

  // Each number of slices has code of its own, with no loop: a small matmul spends a good part of its time here.
  template <int kSlices = 1, typename EpilogueOf>
  __device__ __forceinline__ void finish(const Segment& segment, EpilogueOf epilogue_of) {
    if constexpr (kSlices < kMostKTiles) {
      if (layout_.stage_k_tiles > kSlices) return finish<2 * kSlices>(segment, epilogue_of);
    }
    if constexpr (kSlices == 1) {
      if (!complete(sums_, segment)) return;
#pragma unroll
      for (int s = 0; s < kSubpanelsPerPanel; ++s) epilogue_of(s, 0).store(sums_[s]);
    } else {  // each of a panel's warps adds up some blocks of one subpanel
      constexpr int kKept = ceil_div(kSubpanelsPerPanel * kBlocks, kSlices);
      const int subpanel = k_slice() % kSubpanelsPerPanel, first_block = k_slice() / kSubpanelsPerPanel * kKept;
      publish_sums();
      if (first_block >= kBlocks) return;
      float totals[1][kKept][4] = {};
#pragma unroll
      for (int i = 0; i < kSlices * kKept; ++i) {
        const int other = i / kKept * (kMmaWarps / kSlices) + panel();
        add_partial_sums(totals[0][i % kKept], load_partial_sums(sums_of(other, subpanel, first_block + i % kKept)));
      }
      if (complete(totals, segment)) epilogue_of(subpanel, first_block).store(totals[0]);
    }
  }

  __device__ __forceinline__ SharedAddress sums_of(int warp, int subpanel, int block) const {
    return shared_ + ((warp * kSubpanelsPerPanel + subpanel) * kBlocks + block) * kSumBlockBytes +
           lane() * kVectorBytes;
  }

  __device__ __forceinline__ void publish_sums() const {
    __syncthreads();  // the stages have been read
#pragma unroll
    for (int i = 0; i < kSubpanelsPerPanel * kBlocks; ++i) {
      store_partial_sums(sums_of(warp(), i / kBlocks, i % kBlocks), sums_[i / kBlocks][i % kBlocks]);
    }
    __syncthreads();
  }

  template <int kSubpanels, int kKept>
  __device__ __forceinline__ bool complete(float (&sums)[kSubpanels][kKept][4], const Segment& segment) const {
    return Handover<float, kSubpanels, kKept>(problem_.scratch, blockIdx.x, warp(), kMmaWarps).complete(sums, segment);
  }

  const Problem& problem_;
  const MmaLayout& layout_;
  const SharedAddress shared_;
  float sums_[kSubpanelsPerPanel][kBlocks][4] = {};
};

}  // namespace awq::gemm
