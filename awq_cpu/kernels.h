// What the dispatcher and the instruction sets' files say to each other. Plain data only: see common/compiler.h.
#pragma once

#include <cstdint>

namespace awq {

enum class DType { kFloat32, kBFloat16, kFloat16 };  // in the order of DTYPES in awq/ops/w4a16/cpu.py

enum class Status { kOk, kOutOfMemory };

// y = x w' + bias. All are contiguous, and aligned to their element only.
struct Matmul {
    const void* x;          // [tokens, inputs]
    const int32_t* weight;  // see gemm/layout.h
    const void* bias;       // [outputs], or null
    void* y;                // [tokens, outputs]
    int64_t tokens;
    int64_t outputs;
    int64_t inputs;
    int64_t group_size;
    DType dtype;  // of x, bias and y
};

struct Kernels {
    Status (*w4a16)(const Matmul& matmul, int threads);
};

// Each is the only symbol that its file in isa/ exports.
extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kNeonKernels;
extern const Kernels kNeonDotprodKernels;

}  // namespace awq
