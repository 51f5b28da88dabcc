// Prints the plans that a card would get on mma.sync, and every block's segments under them. It needs no GPU.
//
// Its arguments are the card: compute capability, SMs, KB of shared memory an SM, GB/s and GHz. Each line of its input
// is a matmul: tokens, outputs, inputs, bits and group. Each line of its output is JSON.
#include <cstdio>
#include <cstdlib>

#include "gemm/w4a16.h"

using namespace awq;

cudaError_t gemm::launch_mma(const Problem&, const Plan&, const Device&, cudaStream_t) { return cudaErrorNotSupported; }

void print(const gemm::Plan& plan) {
  std::printf("{\"rows\": %d, \"tokens\": %d, \"tiles\": %d, \"rounds\": %d, \"blocks\": %d, \"blocks_per_sm\": %d, ",
              plan.rows, plan.kernel->tokens, plan.work.tiles, plan.work.rounds, plan.clusters, plan.blocks_per_sm);
  std::printf("\"shared_bytes\": %d, \"most_rounds\": %d, \"segments\": [", plan.shared_bytes,
              plan.work.most_rounds(plan.clusters));
  const char* comma = "";
  for (int block = 0; block < plan.clusters; ++block) {
    plan.work.for_each_segment(block, plan.clusters, [&](const gemm::Segment& segment) {
      std::printf("%s[%d, %d, %d, %d, %d, %d]", comma, block, segment.tile, segment.first_round, segment.end_round,
                  segment.senders, segment.is_head);
      comma = ", ";
    });
  }
  std::printf("]}\n");
}

int main(int count, char** arguments) {
  const int capability = std::atoi(arguments[1]), reserved = capability >= 80 ? 1024 : 0;
  Device device = {};
  device.code_architecture = capability;
  device.mma_clocks = mma_clocks_of(capability / 10, capability % 10);
  device.sm_count = std::atoi(arguments[2]);
  device.shared_bytes_per_sm = std::atoi(arguments[3]) * 1024;
  device.shared_bytes_per_block = device.shared_bytes_per_sm - reserved;
  device.bytes_per_clock = std::atof(arguments[4]) / std::atof(arguments[5]);
  const bool wants_all = count > 6;
  for (gemm::Problem p = {}; std::scanf("%d %d %d %d %d", &p.tokens, &p.outputs, &p.inputs, &p.bits, &p.group) == 5;) {
    for (const gemm::Plan& plan : wants_all ? mma_plans(p, device) : std::vector{choose_mma_plan(p, device)}) print(plan);
  }
}
