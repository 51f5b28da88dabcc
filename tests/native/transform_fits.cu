// Prints the most rows of 128 columns that the transform doesn't decline, on a card with the given shared memory.
// Run it with no GPU visible: the launches that are not declined have no tensors.
#include <cstdio>
#include <cstdlib>

#include "transform/transform.h"

int main(int, char** arguments) {
  awq::Device device = {};
  device.sm_count = 1;
  device.shared_bytes_per_block = device.shared_bytes_per_sm = std::atoi(arguments[1]);
  awq::transform::Problem problem = {};
  problem.tokens = 2, problem.rows = awq::transform::kMaxRows, problem.columns = awq::transform::kMaxColumns;
  while (problem.rows > 1 && launch(problem, device, nullptr) == awq::kTooLargeForCard) --problem.rows;
  std::printf("%d\n", problem.rows);
}
