// The structs that awq/ops/cpu_structs.py declares too. tests/ops/test_structs.py compares them.
#pragma once

#include "../awq_common/struct_layout.h"
#include "kernels.h"

namespace awq {

inline PyObject* struct_layouts(PyObject*, PyObject*) {
    return list_of({
        AWQ_STRUCT("CpuStrides", Strides, AWQ_FIELD(slot), AWQ_FIELD(head)),
        AWQ_STRUCT("CpuHeads", Heads, AWQ_FIELD(queries), AWQ_FIELD(keys), AWQ_FIELD(size), AWQ_FIELD(slots),
                   AWQ_FIELD(key_strides), AWQ_FIELD(value_strides)),
        AWQ_STRUCT("CpuGrids", Grids, AWQ_FIELD(bits), AWQ_FIELD(key_strides), AWQ_FIELD(value_strides)),
        AWQ_STRUCT("CpuFactorSizes", FactorSizes, AWQ_FIELD(left), AWQ_FIELD(right)),
        AWQ_STRUCT("CpuMatmul", Matmul, AWQ_FIELD(x), AWQ_FIELD(weight), AWQ_FIELD(bias), AWQ_FIELD(y),
                   AWQ_FIELD(tokens), AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group_size),
                   AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuGather", Gather, AWQ_FIELD(rows), AWQ_FIELD(weight), AWQ_FIELD(y), AWQ_FIELD(tokens),
                   AWQ_FIELD(outputs), AWQ_FIELD(inputs), AWQ_FIELD(bits), AWQ_FIELD(group_size), AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuNorm", Norm, AWQ_FIELD(x), AWQ_FIELD(residual), AWQ_FIELD(weight), AWQ_FIELD(y),
                   AWQ_FIELD(tokens), AWQ_FIELD(features), AWQ_FIELD(dtype), AWQ_FIELD(eps)),
        AWQ_STRUCT("CpuActivation", Activation, AWQ_FIELD(gate_up), AWQ_FIELD(y), AWQ_FIELD(tokens),
                   AWQ_FIELD(features), AWQ_FIELD(kind), AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuRotary", Rotary, AWQ_FIELD(qkv), AWQ_FIELD(positions), AWQ_FIELD(slots), AWQ_FIELD(cos_sin),
                   AWQ_FIELD(keys), AWQ_FIELD(values), AWQ_FIELD(query_norm), AWQ_FIELD(key_norm), AWQ_FIELD(q),
                   AWQ_FIELD(tokens), AWQ_FIELD(heads), AWQ_FIELD(known_positions), AWQ_FIELD(rotated),
                   AWQ_FIELD(interleaved), AWQ_FIELD(dtype), AWQ_FIELD(eps)),
        AWQ_STRUCT("CpuAttention", Attention, AWQ_FIELD(q), AWQ_FIELD(keys), AWQ_FIELD(key_grids), AWQ_FIELD(values),
                   AWQ_FIELD(value_grids), AWQ_FIELD(query_starts), AWQ_FIELD(key_starts), AWQ_FIELD(key_lengths),
                   AWQ_FIELD(pages), AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(heads), AWQ_FIELD(grids),
                   AWQ_FIELD(sequences), AWQ_FIELD(page_count), AWQ_FIELD(max_queries), AWQ_FIELD(causal),
                   AWQ_FIELD(window), AWQ_FIELD(dtype), AWQ_FIELD(scale), AWQ_FIELD(softcap)),
        AWQ_STRUCT("CpuScreen", Screen, AWQ_FIELD(weight), AWQ_FIELD(rows), AWQ_FIELD(outputs), AWQ_FIELD(inputs),
                   AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuLogits", Logits, AWQ_FIELD(x), AWQ_FIELD(y), AWQ_FIELD(head), AWQ_FIELD(tokens), AWQ_FIELD(top),
                   AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuRoute", Route, AWQ_FIELD(x), AWQ_FIELD(router), AWQ_FIELD(indices), AWQ_FIELD(weights),
                   AWQ_FIELD(tokens), AWQ_FIELD(hidden), AWQ_FIELD(experts), AWQ_FIELD(top_k), AWQ_FIELD(normalize),
                   AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuExperts", Experts, AWQ_FIELD(x), AWQ_FIELD(indices), AWQ_FIELD(weights), AWQ_FIELD(gate_up),
                   AWQ_FIELD(down), AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(hidden), AWQ_FIELD(experts),
                   AWQ_FIELD(top_k), AWQ_FIELD(intermediate), AWQ_FIELD(gate_up_bits),
                   AWQ_FIELD(gate_up_group), AWQ_FIELD(down_bits), AWQ_FIELD(down_group),
                   AWQ_FIELD(activation), AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuSharedExpert", SharedExpert, AWQ_FIELD(x), AWQ_FIELD(gate), AWQ_FIELD(shared), AWQ_FIELD(routed),
                   AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(hidden), AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuQueryKeyNorm", QueryKeyNorm, AWQ_FIELD(qkv), AWQ_FIELD(query_weight), AWQ_FIELD(key_weight),
                   AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(query_features), AWQ_FIELD(key_features),
                   AWQ_FIELD(dtype), AWQ_FIELD(eps), AWQ_FIELD(limit)),
        AWQ_STRUCT("CpuAppend", Append, AWQ_FIELD(q), AWQ_FIELD(k), AWQ_FIELD(v), AWQ_FIELD(slots),
                   AWQ_FIELD(key_offsets), AWQ_FIELD(key_scales), AWQ_FIELD(key_codes), AWQ_FIELD(key_grids),
                   AWQ_FIELD(value_codes), AWQ_FIELD(value_grids), AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(heads),
                   AWQ_FIELD(grids), AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuTransform", Transform, AWQ_FIELD(x), AWQ_FIELD(factors), AWQ_FIELD(y), AWQ_FIELD(tokens),
                   AWQ_FIELD(sizes), AWQ_FIELD(dtype), AWQ_FIELD(scale)),
        AWQ_STRUCT("CpuRounding", Rounding, AWQ_FIELD(x), AWQ_FIELD(factors), AWQ_FIELD(codes), AWQ_FIELD(scales),
                   AWQ_FIELD(tokens), AWQ_FIELD(sizes), AWQ_FIELD(bits), AWQ_FIELD(dtype), AWQ_FIELD(clip)),
        AWQ_STRUCT("CpuIntegerMatmul", IntegerMatmul, AWQ_FIELD(x), AWQ_FIELD(factors), AWQ_FIELD(weight),
                   AWQ_FIELD(bias), AWQ_FIELD(y), AWQ_FIELD(tokens), AWQ_FIELD(outputs), AWQ_FIELD(sizes),
                   AWQ_FIELD(bits), AWQ_FIELD(dtype), AWQ_FIELD(clip)),
        AWQ_STRUCT("CpuPanel", Panel, AWQ_FIELD(aim), AWQ_FIELD(error), AWQ_FIELD(feedback), AWQ_FIELD(table),
                   AWQ_FIELD(problems), AWQ_FIELD(channels), AWQ_FIELD(columns), AWQ_FIELD(max_code),
                   AWQ_FIELD(problem_stride), AWQ_FIELD(feedback_problem_stride), AWQ_FIELD(feedback_row_stride),
                   AWQ_FIELD(dtype)),
        AWQ_STRUCT("CpuSampling", Sampling, AWQ_FIELD(logits), AWQ_FIELD(settings), AWQ_FIELD(text), AWQ_FIELD(pages),
                   AWQ_FIELD(bias_tokens), AWQ_FIELD(bias_values), AWQ_FIELD(masks), AWQ_FIELD(tokens), AWQ_FIELD(rows),
                   AWQ_FIELD(vocabulary), AWQ_FIELD(text_slots), AWQ_FIELD(page_count), AWQ_FIELD(biases),
                   AWQ_FIELD(mask_count), AWQ_FIELD(dtype)),
    });
}

}  // namespace awq
