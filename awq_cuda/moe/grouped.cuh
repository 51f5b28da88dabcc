// What the kernels of a layer of experts hand each other.
//
// The slots are sorted by expert, and each expert's are cut into runs. A run is then the tokens of a dense matmul.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "elementwise/activation.cuh"
#include "gemm/w4a16.h"
#include "moe/moe.h"

namespace awq::moe {

struct alignas(kVectorBytes) Run {
  int expert, first, tokens;  // `first` is a place in the sorted order
};

// How experts are cut: into as few runs as hold `most_tokens`, of about equal length, in multiples of `step`.
struct Cut {
  int most_tokens, step;
};

// The result of sorting, in the layer's scratch. The slots of a lone token need none: each is a run of its own.
struct Order {
  explicit Order(const Layer& layer)
      : run_count(layer.order), runs(reinterpret_cast<Run*>(layer.order) + 1),
        places(reinterpret_cast<int*>(runs + layer.slots())), sorted(layer.tokens > 1) {}

  int* run_count;
  Run* runs;    // [slots] at most
  int* places;  // [slots]
  bool sorted;
};

// One of a layer's two matmuls. The first may read its runs only after `wait_for_previous_kernel`, and lets the next
// kernel start no sooner. So the second may read them, and with them its weights, at once.
struct Matmul {
  gemm::Problem all;  // every run's tokens, and the first expert's weight
  Layer layer;
  Order order;
  bool gated;  // whether it is the first

  __device__ __forceinline__ void wait_for_runs() const {
    if (gated) wait_for_previous_kernel();
  }

  // These reads go around L1, which may hold an earlier call's.
  __device__ __forceinline__ int run_count() const {
    if (!order.sorted) return layer.chosen;
    wait_for_runs();
    return __ldcg(order.run_count);
  }

  __device__ __forceinline__ Run run(int index) const {
    wait_for_runs();
    if (order.sorted) return bit_cast<Run>(__ldcg(reinterpret_cast<const int4*>(order.runs + index)));
    const int expert = __ldcg(layer.indices + index);
    return layer.is_expert(expert) ? Run{expert, index, 1} : Run{0, index, 0};
  }

  __device__ __forceinline__ int first_input(const Run& run) const { return gated && !order.sorted ? 0 : run.first; }

  // The dense matmul of a run, without its y.
  __device__ __forceinline__ gemm::Problem dense(const Run& run) const {
    gemm::Problem problem = all;
    problem.weight = static_cast<const char*>(all.weight) + run.expert * all.weight_bytes();
    problem.x = static_cast<const uint16_t*>(all.x) + int64_t(first_input(run)) * all.inputs;
    problem.tokens = run.tokens;
    return problem;
  }
};

// Stores a lane's sums of the subpanel that starts at output `first_row`. Its two outputs are neighbours, so in the
// first matmul they are a gate and its up.
template <typename T>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Matmul& matmul, const Run& run, int first_row, int lane)
      : matmul_(matmul), stride_(matmul.all.outputs >> matmul.gated) {
    const int row = first_row + lane / 4 * 2, token = lane % 4 * 2;
    tokens_left_ = row < matmul.all.outputs ? run.tokens - token : 0;
    y_ = static_cast<uint16_t*>(matmul.all.y) + int64_t(run.first + token) * stride_ + (row >> matmul.gated);
  }

  __device__ __forceinline__ void store(int block, const float (&sums)[4]) const {
    matmul_.gated ? store_gated(block, sums) : store_plain(block, sums);
  }

  // Stops after the blocks that hold the run.
  template <int kBlocks>
  __device__ __forceinline__ void store(const float (&sums)[kBlocks][4], int tokens) const {
    const auto for_each_block = [&](auto visit) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block % 2 == 0 && block * gemm::kBlockTokens >= tokens) break;
        visit(block);
      }
    };
    if (matmul_.gated) {
      for_each_block([&](int block) { store_gated(block, sums[block]); });
    } else {
      for_each_block([&](int block) { store_plain(block, sums[block]); });
    }
  }

 private:
  __device__ __forceinline__ void store_gated(int block, const float (&sums)[4]) const {
    const auto product = [&](int i) { return elementwise::activate(sums[i], matmul_.layer.activation) * sums[2 + i]; };
    const uint32_t pair = round_pair<T>(product(0), product(1));
#pragma unroll
    for (int i = 0; i < 2; ++i) store_token(block * gemm::kBlockTokens + i, uint16_t(pair >> 16 * i));
  }

  __device__ __forceinline__ void store_plain(int block, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) store_token(block * gemm::kBlockTokens + i, round_pair<T>(sums[i], sums[2 + i]));
  }

  template <typename Bits>
  __device__ __forceinline__ void store_token(int token, Bits bits) const {
    if (token < tokens_left_) *reinterpret_cast<Bits*>(y_ + token * stride_) = bits;
  }

  const Matmul& matmul_;
  uint16_t* y_;
  int stride_, tokens_left_;
};

struct Kernel {
  Cut cut;
  cudaError_t (*launch)(const Matmul&, Cut, const Device&, cudaStream_t);
};

// `tokens_each` is the mean over the experts. Up to this many, few experts need more than one block of tokens.
constexpr int kFewTokensEach = 5;

Kernel decode_kernel();
Kernel wgmma_kernel(int tokens_each);
Kernel mma_kernel(int tokens_each, const Layer& layer, const Device& device);

// Fills the order, and copies each slot's token to its place in `outer`.
cudaError_t sort(const Layer& layer, Cut cut, const Device& device, cudaStream_t stream);

}  // namespace awq::moe
