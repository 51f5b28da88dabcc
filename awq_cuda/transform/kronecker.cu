// The Kronecker transform, on the tensor cores. A Hadamard transform is one too, with factors of plus and minus one.
//
// A block keeps the factors in shared memory and works through tokens, with a warp for each 16 rows. The results go
// back through the token's own place in shared memory, so that they leave in whole vectors.
#include <algorithm>

#include "common/launch.cuh"
#include "transform/strip.cuh"

namespace awq::transform {
namespace {

constexpr int kMaxWarps = kMaxRows / kTile;  // also the most on an SM, which leaves each thread 128 registers

struct Partials {
  uint32_t peaks[kMaxWarps];
  int code_sums[kMaxWarps];
};

// Shared memory holds the partials, the right factor, the stages and then, if there is room, the left factor.
struct Plan {
  int stages;  // 2 if the next token is read while this one is transformed
  bool holds_left;
};

AWQ_HOST_DEVICE constexpr int stage_bytes(int rows, int columns) { return round_up(rows, kTile) * row_bytes(columns); }

// Also where the left factor starts.
AWQ_HOST_DEVICE constexpr int bytes_without_left(int rows, int columns, int stages) {
  return int(sizeof(Partials)) + factor_bytes(columns) + stages * stage_bytes(rows, columns);
}

template <typename T, int kColumns>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, const Plan& plan, char* shared)
      : problem_(problem), plan_(plan), shared_(shared), partials_(*reinterpret_cast<Partials*>(shared)),
        right_(shared_address(shared + sizeof(Partials))) {}

  __device__ __forceinline__ void run() {
    const char* left = copy_factors() + warp() * kTile * row_bytes(problem_.rows);
    wait_for_previous_kernel();
    copy_token(blockIdx.x, stage(0));
#pragma unroll 1
    for (int token = blockIdx.x, slot = 0; token < problem_.tokens; token += gridDim.x, slot ^= plan_.stages - 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (plan_.stages == 2) copy_token(token + gridDim.x, stage(slot ^ 1));
      const OwnStrip strip(left, problem_.rows, stage(slot), right_, lane());
      store(strip, token, stage(slot) + warp() * kTile * kRowBytes);
      if (plan_.stages == 1) copy_token(token + gridDim.x, stage(0));
    }
  }

 private:
  using OwnStrip = Strip<T, kColumns>;
  static constexpr int kRowBytes = OwnStrip::kRowBytes;
  static constexpr int kValueVectors = kColumns / kVectorValues, kCodeVectors = kColumns / kVectorBytes;  // of a row

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }
  __device__ __forceinline__ int own_rows() const { return min(kTile, problem_.rows - warp() * kTile); }
  __device__ __forceinline__ int64_t first_row(int token) const {
    return int64_t(token) * problem_.rows + warp() * kTile;
  }
  __device__ __forceinline__ SharedAddress stage(int slot) const {
    return right_ + factor_bytes(kColumns) + slot * stage_bytes(problem_.rows, kColumns);
  }

  // Where a strip's vector lies, counting `kRowVectors` to a row.
  template <int kRowVectors>
  static __device__ __forceinline__ int offset_of(int vector) {
    return vector / kRowVectors * kRowBytes + vector % kRowVectors * kVectorBytes;
  }

  // Returns where the left factor is to be read.
  __device__ __forceinline__ const char* copy_factors() const {
    const auto copy = [](SharedAddress to, const char* from, int bytes) {
      for (int at = threadIdx.x * kVectorBytes; at < bytes; at += blockDim.x * kVectorBytes) {
        copy_async(to + at, from + at);
      }
    };
    const char* left = static_cast<const char*>(problem_.factors);
    copy(right_, left + factor_bytes(problem_.rows), factor_bytes(kColumns));
    if (!plan_.holds_left) return left;
    const char* held = shared_ + bytes_without_left(problem_.rows, kColumns, plan_.stages);
    copy(shared_address(held), left, factor_bytes(problem_.rows));
    return held;
  }

  // Rows past the last become zeros: the left factor's zeros would not cancel a NaN there.
  __device__ __forceinline__ void copy_token(int token, SharedAddress stage) const {
    if (token >= problem_.tokens) return;
    const uint4* from = static_cast<const uint4*>(problem_.x) + first_row(token) * kValueVectors;
    const SharedAddress rows = stage + warp() * kTile * kRowBytes;
#pragma unroll
    for (int first = 0; first < kTile * kValueVectors; first += kWarpSize) {
      const int vector = first + lane();
      const bool inside = vector < own_rows() * kValueVectors;
      copy_async(rows + offset_of<kValueVectors>(vector), from + (inside ? vector : 0), inside);
    }
    commit_copies();
  }

  __device__ __forceinline__ void store(const OwnStrip& strip, int token, SharedAddress rows) const {
    const Result result = problem_.result;
    if (result != Result::kValues) {
      const uint32_t peak = strip.peak();
      if (lane() == 0) partials_.peaks[warp()] = peak;
    }
    __syncthreads();  // every warp has read the token

    if (result == Result::kValues) {
      strip.store_values(rows, [&](float x) { return x * problem_.scale; });
      return send<kValueVectors>(token, rows);
    }
    const float step =
        __uint_as_float(warp_max_unsigned(lane() < warps() ? partials_.peaks[lane()] : 0)) * problem_.scale;
    const Rounding rounding(step, problem_.highest_code);
    if (result == Result::kRoundedValues) {
      strip.store_values(rows, [&](float x) { return rounding.value(x); });
      return send<kValueVectors>(token, rows);
    }

    const int code_sum = strip.store_codes(rows, rounding);
    if (lane() == 0) partials_.code_sums[warp()] = code_sum;
    result == Result::kBytes ? send<kCodeVectors>(token, rows) : send_nibbles(token, rows);
    __syncthreads();
    if (threadIdx.x == 0) {
      TokenGrid grid = {step, 0};
      for (int other = 0; other < warps(); ++other) grid.code_sum += partials_.code_sums[other];
      static_cast<TokenGrid*>(problem_.grids)[token] = grid;
    }
  }

  template <int kRowVectors>
  __device__ __forceinline__ void send(int token, SharedAddress rows) const {
    uint4* to = static_cast<uint4*>(problem_.y) + first_row(token) * kRowVectors;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTile * kRowVectors; first += kWarpSize) {
      const int vector = first + lane();
      if (vector < own_rows() * kRowVectors) to[vector] = load_shared_uint4(rows + offset_of<kRowVectors>(vector));
    }
    __syncwarp();  // before the next token is copied there
  }

  __device__ __forceinline__ void send_nibbles(int token, SharedAddress rows) const {
    uint4* to = static_cast<uint4*>(problem_.y) + first_row(token) * kCodeVectors / 2;
    __syncwarp();
    for (int vector = lane(); vector < own_rows() * kCodeVectors / 2; vector += kWarpSize) {
      const uint4 a = load_shared_uint4(rows + offset_of<kCodeVectors>(2 * vector));
      const uint4 b = load_shared_uint4(rows + offset_of<kCodeVectors>(2 * vector + 1));
      to[vector] = {low_nibbles(a.x, b.x), low_nibbles(a.y, b.y), low_nibbles(a.z, b.z), low_nibbles(a.w, b.w)};
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const char* const shared_;
  Partials& partials_;
  const SharedAddress right_;
};

template <typename T, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    kronecker(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(128) char transform_shared[];
  let_next_kernel_start();
  if constexpr (kHasTensorCores<T>) Block<T, kColumns>(problem, plan, transform_shared).run();
}

}  // namespace

// Shared memory goes first to the left factor, then to more blocks, then to a second stage.
cudaError_t launch(const Problem& problem, const Device& device, cudaStream_t stream) {
  const auto bytes = [&](Plan plan) {
    return bytes_without_left(problem.rows, problem.columns, plan.stages) +
           (plan.holds_left ? factor_bytes(problem.rows) : 0);
  };
  const int warps = ceil_div(problem.rows, kTile);
  Plan plan = {1, bytes({1, true}) <= device.shared_budget(1)};
  int blocks_per_sm = kMaxWarps / warps;
  while (blocks_per_sm > 1 && bytes(plan) > device.shared_budget(blocks_per_sm)) --blocks_per_sm;
  const int blocks = std::min(problem.tokens, blocks_per_sm * device.sm_count);
  if (blocks < problem.tokens && bytes({2, plan.holds_left}) <= device.shared_budget(blocks_per_sm)) plan.stages = 2;

  const Launch launch(device, dim3(blocks), warps * kWarpSize, bytes(plan), stream);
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
