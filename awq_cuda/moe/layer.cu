// A layer of experts in four launches: the sort, two grouped matmuls, and the weighted sum.
#include "elementwise/vector.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

constexpr int kSumThreads = 64;

// A thread adds up one vector of one token, in the order of its slots.
template <typename T>
__global__ void __launch_bounds__(kSumThreads) weighted_sum(const __grid_constant__ Layer layer, const Order order) {
  constexpr int kAtOnce = 8;  // slots whose reads are in flight together
  const int vectors = layer.hidden / kVectorValues, v = blockIdx.y * kSumThreads + threadIdx.x;
  const int end = (blockIdx.x + 1) * layer.chosen;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (v >= vectors) return;

  elementwise::Vector sum = {};
  for (int first = end - layer.chosen; first < end; first += kAtOnce) {
    uint4 results[kAtOnce];
    float weights[kAtOnce];
    bool counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = min(first + i, end - 1), place = order.sorted ? order.places[slot] : slot;
      counts[i] = first + i < end && layer.is_expert(layer.indices[slot]);
      weights[i] = layer.weights[slot];
      results[i] =
          first + i < end ? __ldcs(static_cast<const uint4*>(layer.outer) + int64_t(place) * vectors + v) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const elementwise::Vector result = elementwise::widen<T>(results[i]);
#pragma unroll
      for (int j = 0; j < kVectorValues; ++j) {
        if (counts[i]) sum.values[j] = fmaf(result.values[j], weights[i], sum.values[j]);
      }
    }
  }
  static_cast<uint4*>(layer.y)[int64_t(blockIdx.x) * vectors + v] = elementwise::narrow<T>(sum);
}

// From the sizes alone, so that a CUDA graph holds whatever the routing.
Kernel choose_kernel(const Layer& layer, const Device& device) {
  if (!device.has_wgmma) return mma_kernel(layer, device);
  const int tokens_each = ceil_div(layer.slots(), layer.experts);
  const bool few = tokens_each <= kFewTokensEach || layer.tokens <= gemm::kBlockTokens;
  return few ? decode_kernel() : wgmma_kernel(tokens_each);
}

Finish first_finish(const Layer& layer) {
  if (layer.activation == elementwise::Activation::kRelu2) return Finish::kSquared;
  return layer.activation == elementwise::Activation::kClampedSwiglu ? Finish::kClamped : Finish::kGated;
}

}  // namespace

cudaError_t launch(const Layer& layer, const Device& device, cudaStream_t stream) {
  const Kernel kernel = choose_kernel(layer, device);
  const Order order(layer);
  if (order.sorted) AWQ_TRY(sort(layer, kernel.cut, device, stream));

  const void* x = order.sorted ? layer.outer : layer.x;
  const int x_tokens = order.sorted ? layer.slots() : 1;
  const gemm::Problem gate_up = {x,
                                 layer.gate_up,
                                 layer.gate_up_bias,
                                 layer.inner,
                                 x_tokens,
                                 layer.gate_up_outputs(),
                                 layer.hidden,
                                 layer.gate_up_bits,
                                 layer.gate_up_group,
                                 layer.bfloat16};
  const gemm::Problem down = {layer.inner,  layer.down,         layer.down_bias, layer.outer,      layer.slots(),
                              layer.hidden, layer.intermediate, layer.down_bits, layer.down_group, layer.bfloat16};
  AWQ_TRY(kernel.launch({gate_up, layer, order, first_finish(layer)}, kernel.cut, device, stream));
  AWQ_TRY(kernel.launch({down, layer, order, Finish::kPlain}, kernel.cut, device, stream));

  const dim3 grid(layer.tokens, ceil_div(layer.hidden, kSumThreads * kVectorValues));
  const Launch summing(device, grid, kSumThreads, 0, stream);
  return with_type(layer.bfloat16, [&](auto type) { return summing.run<weighted_sum<decltype(type)>>(layer, order); });
}

}  // namespace awq::moe
