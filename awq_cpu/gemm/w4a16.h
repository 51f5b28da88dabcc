// The W4A16 matmul: the choice between its kernels.
#pragma once

#include "gemm/decode.h"
#include "gemm/paired.h"
#include "gemm/tiled.h"

namespace awq {
namespace {

constexpr int kMinPairedTokens = 4;  // for fewer, unpacking the weights takes longer than the decode kernel

template <class Isa>
Status w4a16(const Matmul& m, int threads) {
    if constexpr (Isa::kFastPairs) {
        if (m.rounds_inputs && m.tokens >= kMinPairedTokens) return Paired<Isa>::run(m, threads);
    }
    if constexpr (Isa::kDecodeTokens > 0) {
        if (m.tokens <= Isa::kDecodeTokens && decode<Isa>(m, threads)) return Status::kOk;
    }
    return Tiled<Isa>::run(m, threads);
}

}  // namespace
}  // namespace awq
