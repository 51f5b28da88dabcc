// activation(gate) * up. A thread takes one vector.
#include "common/launch.cuh"
#include "elementwise/activation.cuh"
#include "elementwise/vector.cuh"

namespace awq::elementwise {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads) gated_activation(const __grid_constant__ Gate gate, int blocks_per_token) {
  const int vectors = gate.features / kVectorValues, v = blockIdx.x % blocks_per_token * kThreads + threadIdx.x;
  const int64_t row = int64_t(blockIdx.x / blocks_per_token) * vectors;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (v >= vectors) return;

  const uint4* from = static_cast<const uint4*>(gate.gate_up) + 2 * row + v;
  Vector result = widen<T>(from[0]);
  const Vector up = widen<T>(from[vectors]);
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) result.values[i] = activate(result.values[i], gate.activation) * up.values[i];
  static_cast<uint4*>(gate.y)[row + v] = narrow<T>(result);
}

}  // namespace

cudaError_t launch(const Gate& gate, const Device& device, cudaStream_t stream) {
  const int blocks_per_token = ceil_div(gate.features, kThreads * kVectorValues);
  const Launch launch(device, line_of(int64_t(gate.tokens) * blocks_per_token), kThreads, 0, stream);
  return with_type(gate.bfloat16,
                   [&](auto type) { return launch.run<gated_activation<decltype(type)>>(gate, blocks_per_token); });
}

}  // namespace awq::elementwise
