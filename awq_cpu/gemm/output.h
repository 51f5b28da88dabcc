// The last step of every matmul: add the bias in fp32, round once, and drop the padding.
#pragma once

#include "common/dtypes.h"
#include "gemm/tiling.h"

namespace awq {
namespace {

// Writes `sums` [count], which it changes, to one token's outputs from `first_output` on, as far as there are any.
template <int MaxCount>
void write_outputs(const Matmul& m, int64_t token, int64_t first_output, int64_t count, float* sums) {
    count = lesser(count, m.outputs - first_output);
    if (m.bias) {
        float bias[MaxCount];
        read_floats(m.dtype, m.bias, first_output, count, count, bias);
        for (int64_t i = 0; i < count; ++i) sums[i] += bias[i];
    }
    write_floats(m.dtype, m.y, token * m.outputs + first_output, count, sums);
}

// The same for all of a task's `sums` [tiles, tokens, TileOutputs].
template <int TileOutputs>
void write_tiles(const Matmul& m, const Tiling::Task& task, const float* sums) {
    for (int64_t token = 0; token < task.tokens; ++token) {
        float row[kMaxBlockOutputs];
        for (int64_t tile = 0; tile < task.tiles; ++tile) {
            const float* const own = sums + (tile * task.tokens + token) * TileOutputs;
            std::memcpy(row + tile * TileOutputs, own, TileOutputs * sizeof(float));
        }
        write_outputs<kMaxBlockOutputs>(m, task.first_token + token, task.first_tile * TileOutputs,
                                        task.tiles * TileOutputs, row);
    }
}

}  // namespace
}  // namespace awq
