// A mixture of experts. A slot is one of a token's choices: slot t * chosen + j is token t's j-th.
#pragma once

#include "elementwise/elementwise.h"

namespace awq::moe {

constexpr int kMaxExperts = 1024;
constexpr int kMaxChosen = kWarpSize;
constexpr int kMaxLogitTokens = 65535;
// Within these two, the numbers of CTA tiles and panels are ints.
constexpr int kMaxSlots = 1 << 22;
constexpr int kMaxFeatures = 1 << 17;

// logits = x * router' + bias. Rows are whole, aligned vectors.
struct Logits {
  const void* x;       // [tokens][features]
  const void* router;  // [experts][features]
  const void* bias;    // [experts], or null
  void* logits;        // [tokens][experts]
  int tokens, experts, features;
  bool bfloat16;
};

// The most probable experts of each token, best first, with the lower index first on a tie.
struct Choice {
  const void* logits;  // [tokens][experts]
  int* indices;        // [tokens][chosen]
  float* weights;      // the same
  int tokens, experts, chosen;
  bool normalize;  // whether the weights add up to 1 over the chosen experts, rather than over all
  bool bfloat16;
};

// y = the sum over each token's slots of weight * down(activation(gate(x)) * up(x)). All is 16-byte aligned,
// apart from the biases. With kRelu2 there is no gate, and `gate_up` is up alone.
struct Layer {
  const void* x;             // [tokens][hidden]
  const int* indices;        // [slots]; one that names no expert adds nothing
  const float* weights;      // [slots]
  const void* gate_up;       // [experts] of gemm/layout.h; output 2 i is gate i, and output 2 i + 1 is up i
  const void* down;          // [experts] of the same layout
  const void* gate_up_bias;  // [experts][gate_up_outputs()], or null
  const void* down_bias;     // [experts][hidden], or null
  void* y;                   // [tokens][hidden]
  void* outer;               // scratch: [slots][hidden]
  void* inner;               // scratch: [slots][intermediate]
  int* order;                // scratch: 5 * slots + 4
  int tokens, chosen, experts, hidden, intermediate, gate_up_bits, gate_up_group, down_bits, down_group;
  elementwise::Activation activation;
  bool bfloat16;

  AWQ_HOST_DEVICE int slots() const { return tokens * chosen; }
  AWQ_HOST_DEVICE int gate_up_outputs() const {
    return activation == elementwise::Activation::kRelu2 ? intermediate : 2 * intermediate;
  }
  AWQ_HOST_DEVICE bool is_expert(int index) const { return unsigned(index) < unsigned(experts); }
};

cudaError_t launch(const Logits& logits, const Device& device, cudaStream_t stream);
cudaError_t launch(const Choice& choice, const Device& device, cudaStream_t stream);
cudaError_t launch(const Layer& layer, const Device& device, cudaStream_t stream);

}  // namespace awq::moe
