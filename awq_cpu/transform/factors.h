// A transform's two factors, as awq/ops/kronecker/layout.py packs them: left and then right, row-major in bf16, each
// with zeros up to whole tiles.
#pragma once

#include "common/dtypes.h"

namespace awq {
namespace {

constexpr int kFactorTile = 16;  // the right factor must be a whole number of them
constexpr int64_t kMaxFactorOrder = 1 << 16;  // a column's number fits 16 bits

class Factor {
public:
    Factor(const uint16_t* values, int64_t order)
        : values_(values), order_(order), stride_(round_up(order, kFactorTile)) {}

    float at(int64_t row, int64_t column) const { return from_bfloat16(values_[row * stride_ + column]); }
    const uint16_t* end() const { return values_ + stride_ * stride_; }

    // The order of the largest Sylvester matrix S for which this is kron(core, S), whatever the core.
    int64_t sylvester_order() const {
        int64_t order = 1;
        while (order_ % (2 * order) == 0 && doubles(order)) order *= 2;
        return order;
    }

private:
    // Whether the blocks of this size, which are Sylvester's, lie in fours as [B B; B -B]. Their first rows tell.
    bool doubles(int64_t size) const {
        constexpr uint16_t kSign = 0x8000;
        uint16_t differences = 0;
        for (int64_t row = 0; row < order_ && !differences; row += 2 * size) {
            const uint16_t *upper = values_ + row * stride_, *lower = upper + size * stride_;
            const uint16_t bit = static_cast<uint16_t>(size);
            uint16_t column = 0;  // as narrow as the values, for the vectorizer
            for (int64_t i = 0; i < order_; ++i, ++column) {
                const uint16_t in_right_block = (column & bit) ? 0xFFFF : 0;
                differences |= upper[i] ^ lower[i] ^ (in_right_block & kSign);
                differences |= (upper[i] ^ upper[i + size]) & ~in_right_block;
            }
        }
        return !differences;
    }

    const uint16_t* values_;
    int64_t order_;
    int64_t stride_;
};

}  // namespace
}  // namespace awq
