// The W4A16 matmul: the choice between its two kernels.
#pragma once

#include "gemm/decode.h"
#include "gemm/tiled.h"

namespace awq {
namespace {

template <class Isa>
Status w4a16(const Matmul& m, int threads) {
    if constexpr (Isa::kDecodeTokens > 0) {
        if (m.tokens <= Isa::kDecodeTokens && decode<Isa>(m, threads)) return Status::kOk;
    }
    return Tiled<Isa>::run(m, threads);
}

}  // namespace
}  // namespace awq
