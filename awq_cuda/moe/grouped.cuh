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

// What becomes of a matmul's sums. The second matmul's stay plain, and the first's go through the activation.
enum class Finish { kPlain, kSquared, kGated, kClamped };

// One of a layer's two matmuls. The first may read its runs only after `wait_for_previous_kernel`, and lets the next
// kernel start no sooner. So the second may read them, and with them its weights, at once.
struct Matmul {
  gemm::Problem all;  // every run's tokens, and the first expert's weight and bias
  Layer layer;
  Order order;
  Finish finish;

  __device__ __forceinline__ bool is_first() const { return finish != Finish::kPlain; }
  __device__ __forceinline__ bool is_gated() const { return finish >= Finish::kGated; }

  __device__ __forceinline__ void wait_for_runs() const {
    if (is_first()) wait_for_previous_kernel();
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

  __device__ __forceinline__ int first_input(const Run& run) const {
    return is_first() && !order.sorted ? 0 : run.first;
  }

  // The dense matmul of a run, without its y and its bias.
  __device__ __forceinline__ gemm::Problem dense(const Run& run) const {
    gemm::Problem problem = all;
    problem.weight = static_cast<const char*>(all.weight) + run.expert * all.weight_bytes();
    problem.x = static_cast<const uint16_t*>(all.x) + int64_t(first_input(run)) * all.inputs;
    problem.tokens = run.tokens;
    return problem;
  }
};

// Stores a lane's sums of the subpanel that starts at output `first_row`. Its two outputs are neighbours, so where
// there is a gate they are a gate and its up.
template <typename T>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Matmul& matmul, const Run& run, int first_row, int lane)
      : matmul_(matmul), stride_(matmul.all.outputs >> matmul.is_gated()) {
    const int row = first_row + lane / 4 * 2, token = lane % 4 * 2;
    tokens_left_ = row < matmul.all.outputs ? run.tokens - token : 0;
    y_ = static_cast<uint16_t*>(matmul.all.y) + int64_t(run.first + token) * stride_ + (row >> matmul.is_gated());
    if (matmul.all.bias && row < matmul.all.outputs) {
      const T* bias = static_cast<const T*>(matmul.all.bias) + run.expert * matmul.all.outputs + row;
      bias_ = {Pair<T>::widen(bias[0]), Pair<T>::widen(bias[1])};
    }
  }

  // Stops after the blocks that hold so many tokens.
  template <int kBlocks>
  __device__ __forceinline__ void store(const float (&sums)[kBlocks][4],
                                        int tokens = kBlocks * gemm::kBlockTokens) const {
    with_finish([&](auto finish) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block % 2 == 0 && block * gemm::kBlockTokens >= tokens) break;
        store_as<decltype(finish)::value>(block, sums[block]);
      }
    });
  }

 private:
  // Each kind has code of its own, so that none pays for another's arithmetic.
  template <typename Visit>
  __device__ __forceinline__ void with_finish(Visit visit) const {
    if (matmul_.finish == Finish::kPlain) {
      visit(std::integral_constant<Finish, Finish::kPlain>{});
    } else if (matmul_.finish == Finish::kGated) {
      visit(std::integral_constant<Finish, Finish::kGated>{});
    } else if (matmul_.finish == Finish::kClamped) {
      visit(std::integral_constant<Finish, Finish::kClamped>{});
    } else {
      visit(std::integral_constant<Finish, Finish::kSquared>{});
    }
  }

  // sums[i] and sums[2 + i] are the two outputs for the lane's i-th token in the block.
  template <Finish kFinish>
  __device__ __forceinline__ void store_as(int block, const float (&sums)[4]) const {
    const int token = block * gemm::kBlockTokens;
    const float even[2] = {sums[0] + bias_.x, sums[1] + bias_.x}, odd[2] = {sums[2] + bias_.y, sums[3] + bias_.y};
    if constexpr (kFinish == Finish::kGated || kFinish == Finish::kClamped) {
      const auto product = [&](int i) {
        return kFinish == Finish::kClamped ? elementwise::clamped_swiglu(even[i], odd[i])
                                           : elementwise::activate(even[i], matmul_.layer.activation) * odd[i];
      };
      const uint32_t pair = round_pair<T>(product(0), product(1));
#pragma unroll
      for (int i = 0; i < 2; ++i) store_token(token + i, uint16_t(pair >> 16 * i));
    } else {
      const auto result = [](float sum) { return kFinish == Finish::kSquared ? elementwise::relu2(sum) : sum; };
#pragma unroll
      for (int i = 0; i < 2; ++i) store_token(token + i, round_pair<T>(result(even[i]), result(odd[i])));
    }
  }

  template <typename Bits>
  __device__ __forceinline__ void store_token(int token, Bits bits) const {
    if (token < tokens_left_) *reinterpret_cast<Bits*>(y_ + token * stride_) = bits;
  }

  const Matmul& matmul_;
  uint16_t* y_;
  int stride_, tokens_left_;
  float2 bias_ = {0.f, 0.f};
};

struct Kernel {
  Cut cut;
  cudaError_t (*launch)(const Matmul&, Cut, const Device&, cudaStream_t);
};

// `tokens_each` is the mean over the experts. Up to this many, few experts need more than one block of tokens.
constexpr int kFewTokensEach = 5;

Kernel decode_kernel();
Kernel wgmma_kernel(int tokens_each);
Kernel mma_kernel(const Layer& layer, const Device& device);

// Fills the order, and copies each slot's token to its place in `outer`.
cudaError_t sort(const Layer& layer, Cut cut, const Device& device, cudaStream_t stream);

}  // namespace awq::moe
