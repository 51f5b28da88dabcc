// The last step of every matmul: add the bias in fp32, round once, and drop the padding.
#pragma once

#include "common/dtypes.h"
#include "gemm/layout.h"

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

}  // namespace
}  // namespace awq
