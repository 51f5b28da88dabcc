// The Kronecker transform, on the tensor cores. A Hadamard transform is one too, with factors of plus and minus one.
//
// There is one block an SM, which keeps the factors in shared memory. Its warps form teams that each work through
// tokens of their own, with a warp for each 16 rows. While one team multiplies, another rounds or waits for memory.
#include <algorithm>

#include "common/launch.cuh"
#include "common/sm90.cuh"
#include "transform/epilogue.cuh"

namespace awq::transform {
namespace {

constexpr int kMaxTeams = 8;  // more take longer to start than they save
constexpr int kMaxWarps = 32, kPeakBytes = sizeof(uint32_t);

AWQ_HOST_DEVICE constexpr bool uses_wgmma(int columns, bool has_wgmma) { return has_wgmma && columns >= kLineValues; }

// As many as have registers for their sums.
AWQ_HOST_DEVICE constexpr int most_warps(int columns, bool has_wgmma) {
  return columns < kLineValues ? kMaxWarps : columns == kLineValues && has_wgmma ? 24 : 16;
}

// Shared memory holds the left factor if there is room, the right one, each team's stages, and each warp's peak.
struct Plan {
  int tiled_rows, stage_bytes;
  int stages;  // 1 or 2
  int right_start, stages_start, peaks_start;

  AWQ_HOST_DEVICE bool holds_left() const { return right_start > 0; }
  int shared_bytes() const { return peaks_start + kMaxWarps * kPeakBytes; }
};

// A block is (lane, warp tile, team).
__device__ __forceinline__ unsigned lane() { return threadIdx.x; }
__device__ __forceinline__ int teams() { return blockDim.z; }
__device__ __forceinline__ int team_warps() { return blockDim.y; }

// All of a block's threads share this. `source_row` maps a row in shared memory to the factor's own.
template <int kWidth, typename SourceRow>
__device__ __forceinline__ void copy_factor(SwizzledMatrix<kWidth> to, const uint4* from, SourceRow source_row) {
  constexpr unsigned kRowVectors = SwizzledMatrix<kWidth>::kRowVectors;
  const unsigned thread = (threadIdx.z * team_warps() + threadIdx.y) * kWarpSize + lane();
  const unsigned threads = teams() * team_warps() * kWarpSize, vectors = unsigned(to.rows) / kVectorValues;
#pragma unroll 1
  for (int row = thread / kRowVectors; row < to.rows; row += threads / kRowVectors) {
    const uint4* source = from + source_row(row) * vectors;
#pragma unroll 1
    for (unsigned vector = thread % kRowVectors; vector < vectors; vector += kRowVectors) {
      copy_async(to.at(row, vector), source + vector);
    }
  }
}

template <typename T, int kColumns>
class Team {
 public:
  __device__ __forceinline__ Team(const Problem& problem, const Plan& plan, SharedAddress shared)
      : problem_(problem), plan_(plan), shared_(shared), team_(uniform(threadIdx.z)), warp_tile_(uniform(threadIdx.y)) {
  }

  __device__ __forceinline__ void run() const {
    const Products products = {copy_factors(), unsigned(warp_tile_), lane()};
    const int first_token = team_ * gridDim.x + blockIdx.x, stride = teams() * gridDim.x;
    wait_for_previous_kernel();
    copy_token(first_token, 0);
    if (plan_.stages == 2) copy_token(first_token + stride, 1);
    wait_for_tokens<0>();  // and so for the factors
    __syncthreads();

#pragma unroll 1
    for (int token = first_token, slot = 0; token < problem_.tokens; token += stride, slot ^= plan_.stages - 1) {
      wait_for_tokens<1>();
      sync();
      const int next = token + plan_.stages * stride;
      if (kUsesWgmma && plan_.stages == 1) prefetch_token(next);
      Fragments<kColumns> mixed;
      products.mix_rows(mixed, stage(slot));
      sync();
      copy_token(next, slot);
      Sums<kColumns> sums = {};
      products.mix_columns(sums, mixed);
      store(Epilogue<kColumns>(sums, problem_.y, first_row(token), rows_left(), lane()), token);
    }
  }

 private:
  static constexpr bool kUsesWgmma = uses_wgmma(kColumns, kIsHopperCode);
  using Products = std::conditional_t<kUsesWgmma, WarpgroupProducts<T, kColumns>, WarpProducts<T, kColumns>>;

  __device__ __forceinline__ void sync() const { sync_warps(1 + team_, team_warps()); }
  __device__ __forceinline__ int rows_left() const {
    return problem_.rows - warp_tile_ * kTile;
  }  // from this warp tile on
  __device__ __forceinline__ int64_t first_row(int token) const {
    return int64_t(token) * problem_.rows + warp_tile_ * kTile;
  }
  __device__ __forceinline__ SwizzledMatrix<kColumns> stage(int slot) const {
    return {shared_ + plan_.stages_start + (team_ * plan_.stages + slot) * plan_.stage_bytes, plan_.tiled_rows};
  }

  __device__ __forceinline__ Factors<kColumns> copy_factors() const {
    const uint4* left = static_cast<const uint4*>(problem_.factors);
    const bool holds_left = kIsHopperCode || plan_.holds_left();  // Hopper has room for any
    const Factors<kColumns> factors = {
        {shared_, plan_.tiled_rows}, {shared_ + plan_.right_start, kColumns}, holds_left ? nullptr : left};
    if (holds_left) copy_factor(factors.left, left, [](int row) { return row; });
    copy_factor(factors.right, left + plan_.tiled_rows * plan_.tiled_rows / kVectorValues,
                [&](int row) { return Epilogue<kColumns>::column_of(row, problem_.result); });
    commit_copies();
    return factors;
  }

  // Rows past the last become zeros: the left factor's zeros would not cancel a NaN there.
  __device__ __forceinline__ void copy_token(int token, int slot) const {
    constexpr unsigned kRowVectors = kColumns / kVectorValues;
    if (token < problem_.tokens && rows_left() > 0) {
      const uint4* from = static_cast<const uint4*>(problem_.x) + first_row(token) * kRowVectors + lane();
      const int lane_row = lane() / kRowVectors, end = rows_left() - lane_row;
#pragma unroll
      for (int row = 0; row < kTile; row += kWarpSize / kRowVectors) {
        const SwizzledMatrix<kColumns> part = stage(slot).from(warp_tile_ * kTile + row / 8 * 8);
        copy_async(part.at(row % 8 + lane_row, lane() % kRowVectors), from + row * kRowVectors, row < end);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void prefetch_token(int token) const {
    if (token >= problem_.tokens || warp_tile_ > 0 || lane() > 0) return;
    prefetch_bulk(static_cast<const T*>(problem_.x) + first_row(token) * kColumns,
                  problem_.rows * kColumns * sizeof(T));
  }

  // Each stage has a token on its way. This waits for the oldest `kTokens` of those, and for all that came earlier.
  template <int kTokens>
  __device__ __forceinline__ void wait_for_tokens() const {
    plan_.stages == 2 ? wait_for_copies<2 - kTokens>() : wait_for_copies<1 - kTokens>();
    if constexpr (kUsesWgmma) fence_proxy_async();
  }

  __device__ __forceinline__ void store(const Epilogue<kColumns>& epilogue, int token) const {
    const Result result = problem_.result;
    if (result == Result::kValues)
      return epilogue.template store_values<T>([&](float x) { return x * problem_.scale; });

    // Each warp adds its codes to the token's sum, once a barrier has followed this.
    TokenScale* stored = static_cast<TokenScale*>(problem_.token_scales) + token;
    const bool writes_scale = result != Result::kRoundedValues && warp_tile_ == 0 && lane() == 0;
    if (writes_scale) stored->code_sum = 0;
    const float token_scale = team_peak(epilogue.peak()) * problem_.scale;
    if (writes_scale) stored->scale = token_scale;

    const Rounding rounding(token_scale, problem_.highest_code);
    if (result == Result::kRoundedValues) {
      return epilogue.template store_values<T>([&](float x) { return rounding.value(x); });
    }
    const int code_sum = epilogue.store_codes(rounding, result == Result::kNibbles);
    if (lane() == 0) atomicAdd(&stored->code_sum, code_sum);
  }

  __device__ __forceinline__ float team_peak(uint32_t warp_peak) const {
    const SharedAddress peaks = shared_ + plan_.peaks_start + team_ * team_warps() * kPeakBytes;
    if (lane() == 0) store_shared(peaks + warp_tile_ * kPeakBytes, warp_peak);
    sync();
    return __uint_as_float(
        warp_max_unsigned(load_shared_word(peaks + min(int(lane()), team_warps() - 1) * kPeakBytes)));
  }

  const Problem& problem_;
  const Plan& plan_;
  const SharedAddress shared_;
  const int team_, warp_tile_;
};

template <typename T, int kColumns>
__global__ void __launch_bounds__(most_warps(kColumns, kIsHopperCode) * kWarpSize, 1)
    kronecker(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char transform_shared[];
  let_next_kernel_start();
  if constexpr (kHasTensorCores<T>) Team<T, kColumns>(problem, plan, shared_address(transform_shared)).run();
}

Plan lay_out(const Problem& problem, bool holds_left, int teams, int stages) {
  const int rows = round_up(problem.rows, kTile), row_bytes = problem.columns * kValueBytes;
  Plan plan = {rows, rows * row_bytes, stages};
  plan.right_start = holds_left ? rows * round_up(rows * kValueBytes, kLineBytes) : 0;
  plan.stages_start = plan.right_start + problem.columns * row_bytes;
  plan.peaks_start = plan.stages_start + teams * stages * plan.stage_bytes;
  return plan;
}

}  // namespace

// Shared memory goes first to the left factor, then to more teams, then to a second stage.
cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  const auto fits = [&](bool holds_left, int teams, int stages) {
    return lay_out(problem, holds_left, teams, stages).shared_bytes() <= device.shared_budget(1);
  };
  const bool holds_left = fits(true, 1, 1);
  const int warps_multiple = uses_wgmma(problem.columns, device.has_wgmma) ? kWarpgroupWarps : 1;
  const int team_warps = round_up(ceil_div(problem.rows, kTile), warps_multiple);
  const int tokens_per_sm = ceil_div(problem.tokens, device.sm_count);
  int teams = std::min({tokens_per_sm, most_warps(problem.columns, device.has_wgmma) / team_warps, kMaxTeams});
  while (teams > 1 && !fits(holds_left, teams, 1)) --teams;
  const int stages = tokens_per_sm > teams && fits(holds_left, teams, 2) ? 2 : 1;
  const Plan plan = lay_out(problem, holds_left, teams, stages);

  const dim3 grid(std::min(problem.tokens, device.sm_count)), block(kWarpSize, team_warps, teams);
  const Launch launch(device, grid, block, plan.shared_bytes(), stream);
  return with_type(problem.bfloat16, [&](auto type) {
    using T = decltype(type);
    if (problem.columns == 16) return launch.run<kronecker<T, 16>>(problem, plan);
    if (problem.columns == 32) return launch.run<kronecker<T, 32>>(problem, plan);
    if (problem.columns == 64) return launch.run<kronecker<T, 64>>(problem, plan);
    return problem.columns == kMaxColumns ? launch.run<kronecker<T, kMaxColumns>>(problem, plan)
                                          : cudaErrorInvalidValue;
  });
}

}  // namespace awq::transform
