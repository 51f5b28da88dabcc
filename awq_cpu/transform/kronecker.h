// The Kronecker transform, in fp32: each token, as a matrix X, becomes left X right'.
//
// Learned factors take two dense products. Hadamard ones are kron(core, Sylvester's matrix) with a small core, which
// each call finds out from their values. They take butterflies, and a dense product with the core alone.
#pragma once

#include "common/threads.h"
#include "transform/butterflies.h"
#include "transform/factors.h"

namespace awq {
namespace {

template <class Isa>
class Kronecker {
public:
    Kronecker(const uint16_t* factors, FactorSizes sizes)
        : rows_(sizes.left), columns_(sizes.right), matrices_(rows_ * rows_ + columns_ * columns_) {
        if (!matrices_) return;
        const Factor left(factors, rows_), right(left.end(), columns_);
        butterflies_ = right.sylvester_order() == columns_;
        const int64_t merged = butterflies_ ? left.sylvester_order() : 1;  // rows that become one
        rows_ /= merged;
        columns_ *= merged;
        gain_ = right.at(0, 0) * (rows_ == 1 ? left.at(0, 0) : 1);
        for (int64_t row = 0; row < rows_; ++row) {
            float* const entries = core() + row * rows_;
            for (int64_t i = 0; i < rows_; ++i) entries[i] = left.at(row * merged, i * merged);
        }
        for (int64_t column = 0; column < columns_ && !butterflies_; ++column) {
            float* const entries = transposed_right() + column * columns_;
            for (int64_t i = 0; i < columns_; ++i) entries[i] = right.at(i, column);
        }
    }

    // Calls body(token, values) with each token's result, which it may change.
    template <class Body>
    Status for_each_token(const void* x, DType dtype, int64_t tokens, int threads, const Body& body) const {
        constexpr int64_t kProductsPerPass = 8;  // cost about what an elementwise op does
        if (!matrices_) return Status::kOutOfMemory;
        const int64_t features = rows_ * columns_;
        const int64_t passes = 1 + (rows_ + (butterflies_ ? 0 : columns_)) / kProductsPerPass;
        const int64_t scratch_floats = features + rows_ * halfway_stride();
        return for_each_row(tokens, passes * features, threads, scratch_floats, [&](int64_t token, float* scratch) {
            body(token, apply(x, dtype, token, scratch));
        });
    }

private:
    using Floats = typename Isa::Floats;
    static constexpr int kRows = Isa::kTileTokens;
    static constexpr int kVectors = kFactorTile / Isa::kLanes;

    // An odd number of cache lines, so that a column's values use all cache sets.
    int64_t halfway_stride() const { return columns_ | kFactorTile; }
    float* transposed_right() const { return matrices_.data(); }
    float* core() const { return matrices_.data() + (butterflies_ ? 0 : columns_ * columns_); }

    AWQ_NOINLINE float* apply(const void* tokens, DType dtype, int64_t token, float* scratch) const {
        const int64_t features = rows_ * columns_;
        const float* const x = view_floats(dtype, tokens, token * features, features, features, scratch);
        float* const halfway = scratch + features;
        const int64_t stride = halfway_stride();
        if (butterflies_) {
            for (int64_t row = 0; row < rows_; ++row) {
                Butterflies<Isa>::run(x + row * columns_, columns_, gain_, halfway + row * stride);
            }
            if (rows_ == 1) return halfway;
        } else {
            multiply(x, transposed_right(), columns_, columns_, halfway, stride);
        }
        multiply(core(), halfway, rows_, stride, scratch, columns_);
        return scratch;
    }

    // c [rows, columns] = a [rows, depth] * b [depth, columns]
    AWQ_NOINLINE void multiply(const float* a, const float* b, int64_t depth, int64_t b_stride, float* c,
                               int64_t c_stride) const {
        const int64_t rows = rows_, columns = columns_;
        for (int64_t first = 0; first < rows; first += kRows) {
            const auto row_of = [=](int r) { return lesser(first + r, rows - 1); };  // the last tile repeats a row
            for (int64_t column = 0; column < columns; column += kFactorTile) {
                Floats sums[kRows][kVectors] = {};
                for (int64_t i = 0; i < depth; ++i) {
                    AWQ_UNROLL
                    for (int r = 0; r < kRows; ++r) {
                        const Floats entry = Isa::splat(a[row_of(r) * depth + i]);
                        AWQ_UNROLL
                        for (int v = 0; v < kVectors; ++v) {
                            const Floats values = Isa::load(b + i * b_stride + column + v * Isa::kLanes);
                            sums[r][v] = Isa::fma(entry, values, sums[r][v]);
                        }
                    }
                }
                AWQ_UNROLL
                for (int r = 0; r < kRows; ++r) {
                    float* const results = c + row_of(r) * c_stride + column;
                    AWQ_UNROLL
                    for (int v = 0; v < kVectors; ++v) Isa::store(results + v * Isa::kLanes, sums[r][v]);
                }
            }
        }
    }

    int64_t rows_;  // of a token as a matrix. With butterflies, a row is all that they span.
    int64_t columns_;
    Scratch<float> matrices_;
    bool butterflies_ = false;
    float gain_ = 1;  // of the butterflies
};

template <class Isa>
Status transform_tokens(const Transform& t, int threads) {
    const int64_t features = t.sizes.left * t.sizes.right;
    const float scale = static_cast<float>(t.scale);
    const Kronecker<Isa> transform(t.factors, t.sizes);
    return transform.for_each_token(t.x, t.dtype, t.tokens, threads, [&](int64_t token, float* values) {
        for (int64_t i = 0; i < features; ++i) values[i] *= scale;
        write_floats(t.dtype, t.y, token * features, features, values);
    });
}

}  // namespace
}  // namespace awq
