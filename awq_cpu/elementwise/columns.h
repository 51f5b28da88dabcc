// A copy of each token's features, in another order or into a wider tensor.
#pragma once

#include "common/dtypes.h"
#include "common/threads.h"

namespace awq {
namespace {

template <class Value>
void copy_row(const Columns& c, int64_t token) {
    const Value* x = static_cast<const Value*>(c.x) + token * c.features;
    Value* y = static_cast<Value*>(c.y) + token * c.y_stride;
    if (c.order) {
        for (int64_t i = 0; i < c.features; ++i) y[i] = x[clamp(c.order[i], 0, c.features - 1)];
    } else {
        std::memcpy(y, x, c.features * sizeof(Value));
    }
}

inline Status copy_columns(const Columns& c, int threads) {
    const auto copy = c.dtype == DType::kFloat32 ? copy_row<float> : copy_row<uint16_t>;
    return for_each_row(c.tokens, c.features, threads, 0, [&](int64_t token, float*) { copy(c, token); });
}

}  // namespace
}  // namespace awq
