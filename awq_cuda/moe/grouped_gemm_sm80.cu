// The grouped matmul on mma.sync, for every card from Turing on but Hopper. The grid has room for the most runs
// possible.
#include <algorithm>
#include <cmath>

#include "gemm/mainloop_sm80.cuh"
#include "moe/grouped.cuh"

namespace awq::moe {
namespace {

using gemm::MmaShape;

template <typename T, int kTokens, typename P>
__global__ void __launch_bounds__(gemm::kMmaThreads, MmaShape{kTokens}.blocks_per_sm())
    mma_experts(const __grid_constant__ Matmul matmul, const __grid_constant__ gemm::MmaLayout layout, int row_tiles,
                int rounds) {
  extern __shared__ __align__(128) char mma_experts_shared[];
  if constexpr (kHasTensorCores<T> && !kIsHopperCode) {
    const int index = blockIdx.x / row_tiles;
    const Run run = matmul.run(index);  // past the last it is stale, but both reads are then in flight together
    if (index >= matmul.run_count() || run.tokens == 0) return wait_for_previous_kernel();
    const gemm::Problem problem = matmul.dense(run);
    gemm::MmaBlock<T, kTokens, P>(problem, layout, shared_address(mma_experts_shared))
        .run(blockIdx.x % row_tiles * layout.panels(), 0, {0, 0, rounds, 0, false},
             [&](int first_row, int first_token) {
               const Run part = {run.expert, run.first + first_token, run.tokens - first_token};
               return Epilogue<T>(matmul, part, first_row, threadIdx.x % kWarpSize);
             });
  }
}

// The runs that an expert can expect, if tokens choose at random. Its count of tokens is then about normal.
double likely_runs(const Layer& layer, int most_tokens) {
  constexpr int kManyRuns = 8;
  const double share = std::min(double(layer.chosen) / layer.experts, 1.), mean = share * layer.tokens;
  if (mean / most_tokens > kManyRuns) return mean / most_tokens + 0.5;
  double runs = 1 - std::pow(1 - share, layer.tokens);
  for (int full = most_tokens; full < layer.tokens && full < 2. * kManyRuns * most_tokens; full += most_tokens) {
    runs += std::erfc((full + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
  }
  return runs;
}

gemm::Plan likely_best_plan(const Matmul& matmul, Cut cut, const Device& device) {
  const Layer& layer = matmul.layer;
  const auto all_runs = [&](int most_tokens) {
    return std::max(int(std::lround(layer.experts * likely_runs(layer, most_tokens))), 1);
  };
  const int runs = all_runs(cut.most_tokens), experts = all_runs(layer.tokens);
  const auto& kernels = gemm::mma_kernels();
  const auto holds = [&](const gemm::Kernel& kernel) { return kernel.tokens == cut.most_tokens; };
  return gemm::choose_grouped_mma_plan(matmul.all, device, *std::find_if(kernels.begin(), kernels.end(), holds), runs,
                                       experts);
}

cudaError_t launch(const Matmul& matmul, Cut cut, const Device& device, cudaStream_t stream) {
  const gemm::Plan plan = likely_best_plan(matmul, cut, device);
  const int slots = matmul.layer.slots(), row_tiles = ceil_div(matmul.all.outputs, plan.rows);
  const int64_t most_runs =
      matmul.order.sorted ? std::min(slots, slots / cut.most_tokens + matmul.layer.experts) : slots;
  const Launch launch(device, line_of(most_runs * row_tiles), gemm::kMmaThreads, plan.shared_bytes, stream);
  return gemm::with_mma_tokens(plan, [&](auto tokens) {
    return gemm::with_type_and_usual_packing(matmul.all, [&](auto type, auto packing) {
      constexpr auto kKernel = mma_experts<decltype(type), decltype(tokens)::value, decltype(packing)>;
      return launch.run<kKernel>(matmul, gemm::MmaLayout(plan), row_tiles, plan.work.rounds);
    });
  });
}

}  // namespace

// The shape that takes the least time over an expert's runs, of those that fit the card.
Kernel mma_kernel(const Layer& layer, const Device& device) {
  const gemm::Packing widest = {std::max(layer.gate_up_bits, layer.down_bits),
                                std::min(layer.gate_up_group, layer.down_group)};
  int chosen = 0;
  double least = HUGE_VAL;
  for (const int tokens : gemm::kMmaTokens) {
    const MmaShape shape = {tokens};
    const double clocks = likely_runs(layer, tokens) * gemm::mma_round_clocks(device, tokens, 1, shape.blocks_per_sm());
    const bool fits = gemm::least_mma_stages(device.code_architecture) * shape.stage_bytes(1, widest) <=
                      device.shared_bytes_per_block;
    if (fits && clocks < least) chosen = tokens, least = clocks;
  }
  return {{chosen, chosen}, launch};
}

}  // namespace awq::moe
