// What the dispatcher and the instruction sets' files say to each other. Plain data only: see common/compiler.h.
//
// Python packs these structs (awq/ops/cpu_structs.py). Addresses come first, as tests/native/runner.cpp expects.
// Tensors are contiguous unless they have strides here, and aligned to their element only. awq/ops says what they mean.
#pragma once

#include <cstdint>

namespace awq {

struct SamplingRow;

enum class DType : int64_t { kFloat32, kBFloat16, kFloat16 };  // in the order of DTYPES in awq/ops/cpu_support.py

enum class Status { kOk, kOutOfMemory, kInvalid };

// y = x w' + bias
struct Matmul {
    const void* x;          // [tokens, inputs]
    const int32_t* weight;  // see gemm/layout.h
    const void* bias;       // [outputs], or null
    void* y;                // [tokens, outputs]
    int64_t tokens;
    int64_t outputs;
    int64_t inputs;
    int64_t bits;
    int64_t group_size;
    DType dtype;                // of x, bias and y
    int64_t rounds_inputs = 0;  // whether x may be rounded as gemm/fixed_point.h says
};

// Rows of a weight, dequantized.
struct Gather {
    const int64_t* rows;  // [tokens]; one that the weight doesn't have gives NaN
    const int32_t* weight;
    void* y;  // [tokens, inputs]
    int64_t tokens;
    int64_t outputs;
    int64_t inputs;
    int64_t bits;
    int64_t group_size;
    DType dtype;
};

struct Norm {
    const void* x;        // [tokens, features]
    void* residual;       // the same, or null
    const float* weight;  // [features]
    void* y;
    int64_t tokens;
    int64_t features;
    DType dtype;
    double eps;
};

struct Activation {
    enum class Kind : int64_t { kSilu, kGeluTanh, kClampedSwiglu, kRelu2 };  // only experts have the last two

    const void* gate_up;  // [tokens, 2, features]
    void* y;              // [tokens, features]
    int64_t tokens;
    int64_t features;
    Kind kind;
    DType dtype;
};

// The strides of keys or values [slots, key heads, head size], in elements.
struct Strides {
    int64_t slot;
    int64_t head;
};

struct Heads {
    int64_t queries;
    int64_t keys;
    int64_t size;
    int64_t slots;
    Strides key_strides;
    Strides value_strides;
};

// The grids of a quantized cache, whose keys and values are bytes of codes. A plain cache has 0 bits.
struct Grids {
    int64_t bits;
    Strides key_strides;
    Strides value_strides;
};

struct Rotary {
    const void* qkv;           // [tokens, query heads + 2 * key heads, head size]
    const int32_t* positions;  // [tokens]
    const int32_t* slots;      // [tokens]
    const float* cos_sin;      // [known_positions, rotated]
    void* keys;
    void* values;
    const float* query_norm;  // [head size], or null
    const float* key_norm;
    void* q;  // [tokens, query heads, head size]
    int64_t tokens;
    Heads heads;
    int64_t known_positions;
    int64_t rotated;
    int64_t interleaved;
    DType dtype;
    double eps;
};

struct Attention {
    const void* q;  // [tokens, query heads, head size]
    const void* keys;
    const uint16_t* key_grids;  // null for a plain cache
    const void* values;
    const uint16_t* value_grids;
    const int32_t* query_starts;  // [sequences + 1]
    const int32_t* key_starts;    // [sequences]
    const int32_t* key_lengths;   // [sequences]
    const int32_t* pages;         // [page_count], or null; see awq_common/pages.h
    const float* sinks;           // [query heads], or null
    void* y;                      // as q
    int64_t tokens;
    Heads heads;
    Grids grids;
    int64_t sequences;
    int64_t page_count;
    int64_t max_queries;
    int64_t causal;
    int64_t window;
    DType dtype;
    double scale;
    double softcap;
};

struct Append {
    const void* q;             // [tokens, query heads, head size]
    const void* k;             // [tokens, key heads, head size]
    const void* v;             // the same
    const int32_t* slots;      // [tokens]
    const float* key_offsets;  // [key heads, head size]
    const float* key_scales;
    uint8_t* key_codes;
    uint16_t* key_grids;
    uint8_t* value_codes;
    uint16_t* value_grids;
    void* y;  // as q
    int64_t tokens;
    Heads heads;
    Grids grids;
    DType dtype;
};

// An output head and its int8 copy, which head/screen.h describes.
struct Screen {
    const void* weight;  // [outputs, inputs]
    void* rows;
    int64_t outputs;
    int64_t inputs;
    DType dtype;
};

// y = x w', where all but each token's `top` largest may be minus infinity.
struct Logits {
    const void* x;  // [tokens, inputs]
    float* y;       // [tokens, outputs]
    Screen head;    // needs no rows if `top` is 0, which means all
    int64_t tokens;
    int64_t top;
    DType dtype;  // of x
};

struct Route {
    const void* x;       // [tokens, hidden]
    const void* router;  // [experts, hidden]
    const void* bias;    // [experts], or null
    int32_t* indices;    // [tokens, top_k]
    float* weights;      // the same
    int64_t tokens;
    int64_t hidden;
    int64_t experts;
    int64_t top_k;
    int64_t normalize;
    DType dtype;
};

// With kRelu2 they have no gate, and `gate_up` is up alone.
struct Experts {
    const void* x;           // [tokens, hidden]
    const int32_t* indices;  // [tokens, top_k], any values
    const float* weights;    // the same
    const int32_t* gate_up;  // one packed weight after another; the rows of gate and up alternate
    const int32_t* down;
    const void* gate_up_bias;  // [experts, the rows of gate_up], or null
    const void* down_bias;     // [experts, hidden], or null
    void* y;  // as x
    int64_t tokens;
    int64_t hidden;
    int64_t experts;
    int64_t top_k;
    int64_t intermediate;
    int64_t gate_up_bits;
    int64_t gate_up_group;
    int64_t down_bits;
    int64_t down_group;
    Activation::Kind activation;
    DType dtype;
    int64_t rounds_inputs;  // of both matmuls
};

// y = routed + sigmoid(x gate') shared
struct SharedExpert {
    const void* x;     // [tokens, hidden], as are all but the gate
    const void* gate;  // [hidden]
    const void* shared;
    const void* routed;
    void* y;
    int64_t tokens;
    int64_t hidden;
    DType dtype;
};

struct QueryKeyNorm {
    const void* qkv;  // [tokens, query features + 2 * key features]
    const float* query_weight;
    const float* key_weight;
    void* y;
    int64_t tokens;
    int64_t query_features;
    int64_t key_features;
    DType dtype;
    double eps;
    double limit;  // of the results' magnitudes, or 0
};

// The orders of a Kronecker transform's factors. A token has their product of features.
struct FactorSizes {
    int64_t left;
    int64_t right;
};

struct Transform {
    const void* x;            // [tokens, features]
    const uint16_t* factors;  // see transform/factors.h
    void* y;                  // as x
    int64_t tokens;
    FactorSizes sizes;
    DType dtype;
    double scale;
};

// The transform of x is about codes * scales.
struct Rounding {
    const void* x;  // [tokens, features]
    const uint16_t* factors;
    int8_t* codes;  // as x
    float* scales;   // [tokens]
    int64_t tokens;
    FactorSizes sizes;
    int64_t bits;
    DType dtype;
    double clip;
};

constexpr int64_t kMaxIntegerInputs = 1 << 16;  // so that every sum fits int32

// A Matmul of the tokens as Rounding gives them, by a weight with one group.
struct IntegerMatmul {
    const void* x;
    const uint16_t* factors;
    const int32_t* weight;
    const void* bias;
    void* y;
    int64_t tokens;
    int64_t outputs;
    FactorSizes sizes;
    int64_t bits;
    DType dtype;
    double clip;
};

// The quantizer's rounding with the GPTQ update. For k from the last channel to the first, in each column:
//   aim[k] += feedback[k][k + 1:] . error[k + 1:]
//   aim[k] and error[k] both lose the level nearest aim[k]
struct Panel {
    float* aim;             // [problems, channels, columns], with `problem_stride` values between problems
    float* error;           // laid out as aim
    const float* feedback;  // [problems, channels, channels], with the two strides below
    const float* table;     // [max_code + 1] rising levels, or null if they are the codes themselves
    int64_t problems;
    int64_t channels;
    int64_t columns;
    int64_t max_code;
    int64_t problem_stride;
    int64_t feedback_problem_stride;
    int64_t feedback_row_stride;
    DType dtype;  // always fp32
};

// A token from each row of logits, by its own settings. awq_common/sampling.h has the method.
struct Sampling {
    const void* logits;           // [rows, vocabulary]
    const SamplingRow* settings;  // [rows]
    const int32_t* text;          // [text_slots], by the virtual slots of `pages`
    const int32_t* pages;         // [page_count]
    const int32_t* bias_tokens;   // [biases]
    const float* bias_values;
    const uint32_t* masks;  // [mask_count, vocabulary / 32 rounded up]
    int32_t* tokens;        // [rows]
    int64_t rows;
    int64_t vocabulary;
    int64_t text_slots;
    int64_t page_count;
    int64_t biases;
    int64_t mask_count;
    DType dtype;
};

// Column i of y is column order[i] of x.
struct Columns {
    const void* x;         // [tokens, features]
    const int32_t* order;  // [features], or null for the order that they have
    void* y;               // as x, with `y_stride` values from token to token
    int64_t tokens;
    int64_t features;
    int64_t y_stride;
    DType dtype;
};

struct Kernels {
    Status (*w4a16)(const Matmul&, int threads);
    Status (*rms_norm)(const Norm&, int threads);
    Status (*gated_activation)(const Activation&, int threads);
    Status (*rotate_and_cache)(const Rotary&, int threads);
    Status (*cached_attention)(const Attention&, int threads);
    Status (*build_screen)(const Screen&, int threads);
    Status (*logits)(const Logits&, int threads);
    Status (*route)(const Route&, int threads);
    Status (*quantized_experts)(const Experts&, int threads);
    Status (*add_shared_expert)(const SharedExpert&, int threads);
    Status (*norm_queries_and_keys)(const QueryKeyNorm&, int threads);
    Status (*quantize_and_cache)(const Append&, int threads);
    Status (*transform_tokens)(const Transform&, int threads);
    Status (*quantize_tokens)(const Rounding&, int threads);
    Status (*integer_matmul)(const IntegerMatmul&, int threads);
    Status (*gather)(const Gather&, int threads);
    Status (*round_panel)(const Panel&, int threads);
    Status (*sample)(const Sampling&, int threads);
    Status (*copy_columns)(const Columns&, int threads);
};

// Each is the only symbol that its file in isa/ exports.
extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kNeonKernels;
extern const Kernels kNeonDotprodKernels;

}  // namespace awq
