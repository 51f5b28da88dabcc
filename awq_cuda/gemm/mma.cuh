// One patch of a W4A16 matmul on mma.sync, for every card from Turing on.
//
// A block's threads copy weights and activations through a ring of stages in shared memory. Its warps divide the
// patch's bands and each stage's inputs, and add up their sums in a fixed order.
#pragma once

#include "common/launch.cuh"
#include "gemm/operands.cuh"
#include "gemm/output.cuh"

namespace awq::gemm {

constexpr int kMmaBlocksPerSm = 2;

template <int kTokens_, int kRowWarps_, int kInputWarps_, int kStageTiles_>
struct MmaShape {
  static constexpr int kTokens = kTokens_, kRowWarps = kRowWarps_, kInputWarps = kInputWarps_;
  static constexpr int kStageTiles = kStageTiles_;

  static constexpr int kWarps = kRowWarps * kInputWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kStrips = kRowWarps * kBandStrips;
  static constexpr int kRows = kStrips * kStripRows;
  static constexpr int kBlocks = kTokens / kBlockTokens;
  static constexpr int kStageHalves = kStageTiles * kTileHalves;

  // A stage is [half][box], then [tile][strip].
  static constexpr int kBoxBytes = kTokens * kBoxRowBytes;
  static constexpr int kWeightOffset = kStageHalves * kBoxBytes;
  static constexpr int kSumBytes = kInputWarps * kStrips * kBlocks * kSumBlockBytes;

  static_assert(kSumBytes <= kTuringSharedBytes);
  static_assert(kMinStages * (kWeightOffset + kStageTiles * kStrips * strip_bytes(kMinGroup)) <= kTuringSharedBytes);
};

template <typename T, typename S>
class MmaBlock {
 public:
  __device__ __forceinline__ MmaBlock(const Problem& problem, int first_band, int first_token, int stages,
                                      SharedAddress shared)
      : problem_(problem), first_band_(first_band), first_token_(first_token), stages_(stages), shared_(shared),
        tiles_(problem.tiles()), strip_bytes_(strip_bytes(problem.group)),
        stage_bytes_(S::kWeightOffset + S::kStageTiles * S::kStrips * strip_bytes_) {}

  // `output_at(first_row)` gives what stores a strip's sums.
  template <typename OutputAt>
  __device__ __forceinline__ void run(OutputAt output_at) {
    const int rounds = ceil_div(tiles_, S::kStageTiles), lead = stages_ - 1;
    for (int round = 0; round < lead; ++round) copy_weights(round, stage(round));
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int round = 0; round < lead; ++round) {
      copy_activations(round, stage(round));
      commit_copies();
    }

    for (int round = 0, slot = 0, free_slot = lead; round < rounds; ++round) {
      wait_for_oldest_stage();
      __syncthreads();
      copy_weights(round + lead, stage(free_slot));
      copy_activations(round + lead, stage(free_slot));
      commit_copies();
#pragma unroll
      for (int i = 0; i < S::kStageHalves / S::kInputWarps; ++i) {
        const int half = i * S::kInputWarps + input_warp();
        if (round * S::kStageTiles + half / kTileHalves < tiles_) multiply(stage(slot), half);
      }
      free_slot = slot;
      slot = slot == lead ? 0 : slot + 1;
    }
    add_up_and_store(output_at);
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int input_warp() { return warp() / S::kRowWarps; }
  static __device__ __forceinline__ int warp_strip(int i) { return warp() % S::kRowWarps * kBandStrips + i; }
  __device__ __forceinline__ SharedAddress stage(int slot) const { return shared_ + slot * stage_bytes_; }

  __device__ __forceinline__ void wait_for_oldest_stage() const {
    static_assert(kMinStages == 2 && kMaxMmaStages == 4);
    if (stages_ == 2) wait_for_copies<0>();
    if (stages_ == 3) wait_for_copies<1>();
    if (stages_ == 4) wait_for_copies<2>();
  }

  // Each warp copies whole bands' tiles. Bands past the last are left as they are: they reach only dropped sums.
  __device__ __forceinline__ void copy_weights(int round, SharedAddress stage) const {
    constexpr int kPieces = S::kStageTiles * S::kRowWarps;
    constexpr int kPassBytes = kWarpSize * kVectorBytes, kCodePasses = kBandStrips * kStripCodeBytes / kPassBytes;
    const int bytes = kBandStrips * strip_bytes_;
#pragma unroll
    for (int first = 0; first < kPieces; first += S::kWarps) {
      const int piece = first + warp();
      const int tile = round * S::kStageTiles + piece / S::kRowWarps, band = first_band_ + piece % S::kRowWarps;
      if (piece >= kPieces || tile >= tiles_ || band >= problem_.bands()) continue;
      const int64_t offset = (int64_t(band) * tiles_ + tile) * bytes + lane() * kVectorBytes;
      const char* from = static_cast<const char*>(problem_.weight) + offset;
      const SharedAddress to = stage + S::kWeightOffset + piece * bytes + lane() * kVectorBytes;
#pragma unroll
      for (int pass = 0; pass <= kCodePasses; ++pass) {
        const bool inside = pass < kCodePasses || pass * kPassBytes + lane() * kVectorBytes < bytes;
        if (inside) copy_async(to + pass * kPassBytes, from + pass * kPassBytes);
      }
    }
  }

  // Tokens past the last are left as they are: they reach only sums that are dropped.
  __device__ __forceinline__ void copy_activations(int round, SharedAddress stage) const {
    constexpr int kBoxVectors = kBoxRowBytes / kVectorBytes;
    constexpr int kRowVectors = S::kStageHalves * kBoxVectors, kPassTokens = S::kThreads / kRowVectors;
    static_assert(S::kThreads % kRowVectors == 0 && S::kTokens % kPassTokens == 0);
    const int vector = threadIdx.x % kRowVectors;
    const int input = round * S::kStageTiles * kTileInputs + vector * kVectorValues;
    if (input >= tiles_ * kTileInputs) return;
    const bool inside = input < problem_.inputs;
    const T* from = static_cast<const T*>(problem_.x) + int64_t(first_token_) * problem_.inputs + (inside ? input : 0);
    const SharedAddress box = stage + vector / kBoxVectors * S::kBoxBytes;
#pragma unroll
    for (int pass = 0; pass < S::kTokens / kPassTokens; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / kRowVectors;
      if (first_token_ + token < problem_.tokens) {
        copy_async(box + box_offset(token, vector % kBoxVectors), from + int64_t(token) * problem_.inputs, inside);
      }
    }
  }

  // Works through one half in two chunks, as that is the smallest group and what one ldmatrix brings.
  __device__ __forceinline__ void multiply(SharedAddress stage, int half) {
    constexpr int kChunkSteps = kMatrixSteps, kChunkInputs = kChunkSteps * kStepInputs;
    const int group_shift = __ffs(problem_.group) - 1;
    const SharedAddress box = stage + half * S::kBoxBytes;
    SharedAddress strips[kBandStrips];
    Codes codes[kBandStrips];
    Scaling<T> scalings[kBandStrips];
#pragma unroll
    for (int s = 0; s < kBandStrips; ++s) {
      strips[s] = stage + S::kWeightOffset + (half / kTileHalves * S::kStrips + warp_strip(s)) * strip_bytes_;
      codes[s] = load_codes(strips[s], half % kTileHalves, lane());
    }
#pragma unroll
    for (int chunk = 0; chunk < kHalfSteps / kChunkSteps; ++chunk) {
      uint32_t a[kBandStrips][kChunkSteps][4];
#pragma unroll
      for (int s = 0; s < kBandStrips; ++s) {
        if (chunk == 0 || problem_.group == kChunkInputs) {
          const int input = half % kTileHalves * kHalfInputs + chunk * kChunkInputs;
          scalings[s] = Scaling<T>(strips[s], input >> group_shift, lane());
        }
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          scalings[s].dequantize(a[s][step], codes[s].step[chunk * kChunkSteps + step]);
        }
      }
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        uint32_t b[2 * kChunkSteps];
        load_activations(b, box, block, chunk * kChunkSteps, lane());
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
          for (int s = 0; s < kBandStrips; ++s) mma<T>(sums_[s][block], a[s][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ SharedAddress partial_sums(int input_warp, int strip, int block) const {
    return shared_ + ((input_warp * S::kStrips + strip) * S::kBlocks + block) * kSumBlockBytes + lane() * kVectorBytes;
  }

  template <typename OutputAt>
  __device__ __forceinline__ void add_up_and_store(OutputAt output_at) const {
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kBandStrips; ++s) {
#pragma unroll
      for (int block = 0; block < S::kBlocks; ++block) {
        store_partial_sums(partial_sums(input_warp(), warp_strip(s), block), sums_[s][block]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kBandStrips; ++s) {
      const auto out = output_at(first_band_ * kBandRows + warp_strip(s) * kStripRows);
      for (int block = input_warp(); block < S::kBlocks; block += S::kInputWarps) {
        float total[4] = {};
#pragma unroll
        for (int part = 0; part < S::kInputWarps; ++part) {
          add_partial_sums(total, load_partial_sums(partial_sums(part, warp_strip(s), block)));
        }
        out.store(block, total);
      }
    }
  }

  const Problem& problem_;
  const int first_band_, first_token_, stages_;
  const SharedAddress shared_;
  const int tiles_, strip_bytes_, stage_bytes_;
  float sums_[kBandStrips][S::kBlocks][4] = {};
};

}  // namespace awq::gemm
