// Rounding one panel. A thread takes one column, and holds it in registers.
#include "common/integers.h"
#include "common/launch.cuh"
#include "quantize/rounding.h"

namespace awq::quantize {
namespace {

constexpr int kChannels = kMaxPanelChannels;
constexpr int kThreads = kChannels * kChannels;  // each loads one value of the feedback

__device__ __forceinline__ float nearest_level(const Panel& panel, float aim) {
  if (!panel.table) return fminf(fmaxf(rintf(aim), 0), panel.max_code);
  int code = 0;
  for (int step = (panel.max_code + 1) / 2; step > 0; step /= 2) {  // a table's size is a power of two
    const float* above = panel.table + code + step;
    if (aim > (__ldg(above - 1) + __ldg(above)) / 2) code += step;
  }
  return __ldg(panel.table + code);
}

__global__ void __launch_bounds__(kThreads) round_panel(const __grid_constant__ Panel panel) {
  extern __shared__ float feedback[];  // [kChannels][kChannels]
  const int blocks_per_problem = ceil_div(panel.columns, kThreads);
  const int64_t problem = blockIdx.x / blocks_per_problem;
  const int column = blockIdx.x % blocks_per_problem * kThreads + threadIdx.x;
  wait_for_previous_kernel();

  const int row = threadIdx.x / kChannels, source = threadIdx.x % kChannels;
  const float* wanted = panel.feedback + problem * panel.feedback_problem_stride + row * panel.feedback_row_stride;
  feedback[threadIdx.x] = row < source && source < panel.channels ? wanted[source] : 0;
  __syncthreads();
  if (column >= panel.columns) return;

  const int64_t first = problem * panel.problem_stride + column;
  float aim[kChannels], error[kChannels];
#pragma unroll
  for (int k = 0; k < kChannels; ++k) {
    const int64_t at = first + int64_t(k) * panel.columns;
    aim[k] = k < panel.channels ? panel.aim[at] : 0;
    error[k] = k < panel.channels ? panel.error[at] : 0;
  }

#pragma unroll
  for (int k = kChannels - 1; k >= 0; --k) {
    if (k >= panel.channels) continue;
    const int64_t at = first + int64_t(k) * panel.columns;
    const float level = nearest_level(panel, aim[k]);
    const float made = error[k] - level;
    panel.aim[at] = aim[k] - level;
    panel.error[at] = made;
#pragma unroll
    for (int later = 0; later < k; ++later) aim[later] = fmaf(feedback[later * kChannels + k], made, aim[later]);
  }
}

}  // namespace

cudaError_t launch(const Panel& panel, const Device& device, cudaStream_t stream) {
  const dim3 grid = line_of(int64_t(panel.problems) * ceil_div(panel.columns, kThreads));
  return Launch(device, grid, kThreads, kThreads * sizeof(float), stream).run<round_panel>(panel);
}

}  // namespace awq::quantize
