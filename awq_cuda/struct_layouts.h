// The structs that awq/ops/cuda_structs.py declares too. tests/ops/test_structs.py compares them.
#pragma once

#include "../awq_common/struct_layout.h"
#include "attention/attention.h"
#include "common/cache.h"
#include "elementwise/elementwise.h"
#include "gemm/fused.h"
#include "gemm/gather.h"
#include "gemm/w4a16.h"
#include "integer/integer.h"
#include "moe/moe.h"
#include "quantize/rounding.h"
#include "sampling/sampling.h"
#include "transform/transform.h"

namespace awq {

inline PyObject* struct_layouts(PyObject*, PyObject*) {
  return list_of({
      AWQ_STRUCT("CudaCache", Cache, AWQ_FIELD(data), AWQ_FIELD(slot_stride), AWQ_FIELD(head_stride)),
      AWQ_STRUCT("CudaMatmul", gemm::Problem, AWQ_FIELD(x), AWQ_FIELD(weight), AWQ_FIELD(bias), AWQ_FIELD(y),
                 AWQ_FIELD(tokens), AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group),
                 AWQ_FIELD(bfloat16), AWQ_FIELD(scratch)),
      AWQ_STRUCT("CudaFusedMatmul", gemm::FusedProblem, AWQ_FIELD(x), AWQ_FIELD(weight), AWQ_FIELD(bias), AWQ_FIELD(y),
                 AWQ_FIELD(tokens), AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group),
                 AWQ_FIELD(bfloat16), AWQ_FIELD(scratch), AWQ_FIELD(x_squares), AWQ_FIELD(residual), AWQ_FIELD(norm),
                 AWQ_FIELD(y_squares), AWQ_FIELD(eps), AWQ_FIELD(activation), AWQ_FIELD(gated)),
      AWQ_STRUCT("CudaGather", gemm::Gather, AWQ_FIELD(rows), AWQ_FIELD(weight), AWQ_FIELD(y), AWQ_FIELD(tokens),
                 AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaIntegerMatmul", integer::Problem, AWQ_FIELD(x), AWQ_FIELD(weight), AWQ_FIELD(bias), AWQ_FIELD(y),
                 AWQ_FIELD(tokens), AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group),
                 AWQ_FIELD(bfloat16), AWQ_FIELD(scratch), AWQ_FIELD(token_scales), AWQ_FIELD(nibbles)),
      AWQ_STRUCT("CudaTransform", transform::Problem, AWQ_FIELD(x), AWQ_FIELD(factors), AWQ_FIELD(y),
                 AWQ_FIELD(token_scales), AWQ_FIELD(tokens), AWQ_FIELD(rows), AWQ_FIELD(columns), AWQ_FIELD(result),
                 AWQ_FIELD(scale), AWQ_FIELD(highest_code), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaNorm", elementwise::Norm, AWQ_FIELD(x), AWQ_FIELD(residual), AWQ_FIELD(sum), AWQ_FIELD(weight),
                 AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(features), AWQ_FIELD(eps), AWQ_FIELD(wide_weight),
                 AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaGate", elementwise::Gate, AWQ_FIELD(gate_up), AWQ_FIELD(y), AWQ_FIELD(tokens),
                 AWQ_FIELD(features), AWQ_FIELD(activation), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaRotary", elementwise::Rotary, AWQ_FIELD(qkv), AWQ_FIELD(positions), AWQ_FIELD(slots),
                 AWQ_FIELD(cos_sin), AWQ_FIELD(query_norm), AWQ_FIELD(key_norm), AWQ_FIELD(q), AWQ_FIELD(keys),
                 AWQ_FIELD(values), AWQ_FIELD(tokens), AWQ_FIELD(heads), AWQ_FIELD(key_heads), AWQ_FIELD(head_size),
                 AWQ_FIELD(rotated), AWQ_FIELD(table_rows), AWQ_FIELD(cache_slots), AWQ_FIELD(eps),
                 AWQ_FIELD(interleaved), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaAttention", attention::Problem, AWQ_FIELD(q), AWQ_FIELD(out), AWQ_FIELD(keys), AWQ_FIELD(values),
                 AWQ_FIELD(key_grids), AWQ_FIELD(value_grids), AWQ_FIELD(query_starts), AWQ_FIELD(key_starts),
                 AWQ_FIELD(key_lengths), AWQ_FIELD(pages), AWQ_FIELD(sinks), AWQ_FIELD(partial), AWQ_FIELD(tokens),
                 AWQ_FIELD(sequences), AWQ_FIELD(heads), AWQ_FIELD(key_heads), AWQ_FIELD(head_size),
                 AWQ_FIELD(cache_slots), AWQ_FIELD(bits), AWQ_FIELD(page_count), AWQ_FIELD(max_queries),
                 AWQ_FIELD(window), AWQ_FIELD(splits), AWQ_FIELD(scale), AWQ_FIELD(softcap), AWQ_FIELD(causal),
                 AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaAppend", attention::Append, AWQ_FIELD(q), AWQ_FIELD(k), AWQ_FIELD(v), AWQ_FIELD(slots),
                 AWQ_FIELD(key_offsets), AWQ_FIELD(key_scales), AWQ_FIELD(rotated_q), AWQ_FIELD(keys),
                 AWQ_FIELD(values), AWQ_FIELD(key_grids), AWQ_FIELD(value_grids), AWQ_FIELD(tokens), AWQ_FIELD(heads),
                 AWQ_FIELD(key_heads), AWQ_FIELD(head_size), AWQ_FIELD(cache_slots), AWQ_FIELD(bits),
                 AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaLogits", moe::Logits, AWQ_FIELD(x), AWQ_FIELD(router), AWQ_FIELD(bias), AWQ_FIELD(logits),
                 AWQ_FIELD(tokens), AWQ_FIELD(experts), AWQ_FIELD(features), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaChoice", moe::Choice, AWQ_FIELD(logits), AWQ_FIELD(indices), AWQ_FIELD(weights),
                 AWQ_FIELD(tokens), AWQ_FIELD(experts), AWQ_FIELD(chosen), AWQ_FIELD(normalize), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaExperts", moe::Layer, AWQ_FIELD(x), AWQ_FIELD(indices), AWQ_FIELD(weights), AWQ_FIELD(gate_up),
                 AWQ_FIELD(down), AWQ_FIELD(gate_up_bias), AWQ_FIELD(down_bias), AWQ_FIELD(y), AWQ_FIELD(outer),
                 AWQ_FIELD(inner), AWQ_FIELD(order), AWQ_FIELD(tokens), AWQ_FIELD(chosen), AWQ_FIELD(experts),
                 AWQ_FIELD(hidden), AWQ_FIELD(intermediate), AWQ_FIELD(gate_up_bits), AWQ_FIELD(gate_up_group),
                 AWQ_FIELD(down_bits), AWQ_FIELD(down_group), AWQ_FIELD(activation), AWQ_FIELD(bfloat16)),
      AWQ_STRUCT("CudaPanel", quantize::Panel, AWQ_FIELD(aim), AWQ_FIELD(error), AWQ_FIELD(feedback), AWQ_FIELD(table),
                 AWQ_FIELD(problems), AWQ_FIELD(channels), AWQ_FIELD(columns), AWQ_FIELD(max_code),
                 AWQ_FIELD(problem_stride), AWQ_FIELD(feedback_problem_stride), AWQ_FIELD(feedback_row_stride)),
      AWQ_STRUCT("CudaSampling", sampling::Problem, AWQ_FIELD(logits), AWQ_FIELD(settings), AWQ_FIELD(text),
                 AWQ_FIELD(pages), AWQ_FIELD(bias_tokens), AWQ_FIELD(bias_values), AWQ_FIELD(masks), AWQ_FIELD(scores),
                 AWQ_FIELD(segments), AWQ_FIELD(tokens), AWQ_FIELD(rows), AWQ_FIELD(vocabulary), AWQ_FIELD(text_slots),
                 AWQ_FIELD(page_count), AWQ_FIELD(biases), AWQ_FIELD(mask_count), AWQ_FIELD(float32),
                 AWQ_FIELD(bfloat16)),
  });
}

}  // namespace awq
