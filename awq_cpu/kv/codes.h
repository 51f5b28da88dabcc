// One row of the quantized cache, to and from floats. awq/ops/kv describes the layout.
#pragma once

#include "common/math.h"

namespace awq {
namespace {

constexpr int kUnits = 8;  // of 16 bits, in a run
constexpr int kRunBytes = 2 * kUnits;

constexpr DType grid_type(DType dtype) { return dtype == DType::kFloat16 ? dtype : DType::kBFloat16; }

struct Grid {
    float scale;
    float centre;
};

AWQ_INLINE Grid read_grid(DType dtype, const uint16_t* grid) {
    if (grid_type(dtype) == DType::kFloat16) return {from_float16(grid[0]), from_float16(grid[1])};
    return {from_bfloat16(grid[0]), from_bfloat16(grid[1])};
}

template <int Bits>
struct Codes {
    static constexpr int kFields = 16 / Bits;  // in a unit
    static constexpr int kRunValues = kFields * kUnits;
    static constexpr int kMiddle = 1 << (Bits - 1);
    static constexpr int kLast = (1 << Bits) - 1;

    static AWQ_INLINE void read(const uint8_t* codes, Grid grid, int64_t size, float* __restrict row) {
        for (const float* end = row + size; row != end; codes += kRunBytes, row += kRunValues) {
            uint16_t units[kUnits];
            std::memcpy(units, codes, kRunBytes);
            AWQ_UNROLL
            for (int field = 0; field < kFields; ++field) {
                AWQ_VECTORIZE
                for (int unit = 0; unit < kUnits; ++unit) {
                    const int32_t code = int32_t{units[unit]} >> (field * Bits) & kLast;
                    row[field * kUnits + unit] = static_cast<float>(code - kMiddle) * grid.scale + grid.centre;
                }
            }
        }
    }

    static void write(DType dtype, const float* row, int64_t size, uint8_t* codes, uint16_t* stored_grid) {
        const Grid exact = fit(row, size);
        const float pair[] = {exact.scale, exact.centre};
        write_floats(grid_type(dtype), stored_grid, 0, 2, pair);
        const Grid grid = read_grid(dtype, stored_grid);
        for (const float* end = row + size; row != end; codes += kRunBytes, row += kRunValues) {
            uint16_t units[kUnits] = {};
            for (int field = 0; field < kFields; ++field) {
                for (int unit = 0; unit < kUnits; ++unit) {
                    units[unit] |= static_cast<uint16_t>(nearest(row[field * kUnits + unit], grid) << (field * Bits));
                }
            }
            std::memcpy(codes, units, kRunBytes);
        }
    }

private:
    // From the least value to the largest. A NaN in the row makes it NaN.
    static Grid fit(const float* row, int64_t size) {
        float least = row[0], most = row[0];
        for (int64_t i = 1; i < size; ++i) least = smaller(row[i], least), most = larger(row[i], most);
        const int32_t largest = largest_magnitude_bits(row, size);
        const float scale = largest > kInfinity ? bit_cast<float>(largest) : (most - least) / kLast;
        return {scale, least + kMiddle * scale};
    }

    static AWQ_INLINE int32_t nearest(float value, Grid grid) {
        const float level = select(grid.scale > 0, (value - grid.centre) / grid.scale, 0.f);
        return nearest_integer(smaller(larger(level, -kMiddle), kLast - kMiddle)) + kMiddle;
    }
};

}  // namespace
}  // namespace awq
