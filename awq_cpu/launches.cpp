#include "launches.h"

#include <cstring>

#include "../awq_common/pages.h"
#include "gemm/layout.h"
#include "transform/factors.h"

namespace awq {
namespace {

static_assert(sizeof(void*) == sizeof(int64_t));

// awq.ops has checked the tensors. These checks keep a mistake there from becoming a crash.
template <class... Sizes>
bool positive(Sizes... sizes) {
    return ((sizes > 0) && ...);
}

bool is_valid(DType dtype) { return dtype >= DType::kFloat32 && dtype <= DType::kFloat16; }

bool is_packed(int64_t inputs, int64_t bits, int64_t group_size) {
    if (!positive(inputs, group_size) || !has_kernels(bits)) return false;
    return group_size == inputs || (group_size % kChunk == 0 && inputs % group_size == 0);
}

bool is_valid(const Matmul& m) {
    return positive(m.tokens, m.outputs) && is_packed(m.inputs, m.bits, m.group_size) && m.x && m.weight && m.y;
}

bool is_valid(const Gather& g) {
    return positive(g.tokens, g.outputs) && is_packed(g.inputs, g.bits, g.group_size) && g.rows && g.weight && g.y;
}

bool is_valid(const Norm& n) { return positive(n.tokens, n.features) && n.x && n.weight && n.y; }

bool is_valid(const Activation& a) { return positive(a.tokens, a.features) && a.gate_up && a.y; }

bool is_valid(const Rotary& r) {
    const bool cache = r.heads.slots == 0 || (r.keys && r.values);
    return positive(r.tokens, r.heads.queries, r.heads.keys, r.known_positions, r.rotated) &&
           r.rotated <= r.heads.size && cache && r.qkv && r.positions && r.slots && r.cos_sin && r.q;
}

bool is_quantizable(const Heads& h, const Grids& g) { return (g.bits == 4 || g.bits == 8) && h.size % 32 == 0; }

bool is_valid(const Append& a) {
    const bool cache = a.heads.slots == 0 || (a.key_codes && a.key_grids && a.value_codes && a.value_grids);
    return positive(a.tokens, a.heads.queries, a.heads.keys, a.heads.size) && a.heads.queries % a.heads.keys == 0 &&
           is_quantizable(a.heads, a.grids) && cache && a.q && a.k && a.v && a.slots && a.key_offsets &&
           a.key_scales && a.y;
}

bool is_valid(const Attention& a) {
    const bool grids = a.grids.bits == 0 || (is_quantizable(a.heads, a.grids) && a.key_grids && a.value_grids);
    const bool pages = !a.pages || (a.page_count > 0 && a.heads.slots % kPageSlots == 0);
    return positive(a.tokens, a.heads.queries, a.heads.keys, a.heads.size, a.heads.slots, a.sequences) &&
           a.heads.queries % a.heads.keys == 0 && a.q && a.keys && a.values && a.query_starts && a.key_starts &&
           a.key_lengths && a.y && grids && pages;
}

bool is_valid(const Screen& s) { return positive(s.outputs, s.inputs) && s.weight && s.rows; }

bool is_valid(const Logits& l) {
    const bool screened = l.top == 0 || (l.top > 0 && l.top <= l.head.outputs && l.head.rows);
    return positive(l.tokens, l.head.outputs, l.head.inputs) && screened && is_valid(l.head.dtype) && l.head.weight &&
           l.x && l.y;
}

bool is_valid(const Route& r) {
    return positive(r.tokens, r.hidden, r.top_k) && r.top_k <= r.experts && r.experts <= INT32_MAX && r.x && r.router &&
           r.indices && r.weights;
}

bool is_valid(const Experts& e) {
    return positive(e.tokens, e.experts, e.top_k) && is_packed(e.hidden, e.gate_up_bits, e.gate_up_group) &&
           is_packed(e.intermediate, e.down_bits, e.down_group) && e.x && e.indices && e.weights && e.gate_up &&
           e.down && e.y;
}

bool is_valid(const SharedExpert& s) {
    return positive(s.tokens, s.hidden) && s.x && s.gate && s.shared && s.routed && s.y;
}

bool is_valid(const QueryKeyNorm& n) {
    return positive(n.tokens, n.query_features, n.key_features) && n.qkv && n.query_weight && n.key_weight && n.y;
}

bool is_valid(FactorSizes sizes) {
    return positive(sizes.left, sizes.right) && greater(sizes.left, sizes.right) <= kMaxFactorOrder &&
           sizes.right % kFactorTile == 0;
}

bool is_rounding(int64_t bits, double clip) { return (bits == 4 || bits == 8) && clip > 0 && clip <= 1; }

bool is_valid(const Transform& t) { return positive(t.tokens) && is_valid(t.sizes) && t.x && t.factors && t.y; }

bool is_valid(const Rounding& r) {
    return positive(r.tokens) && is_valid(r.sizes) && is_rounding(r.bits, r.clip) && r.x && r.factors && r.codes &&
           r.scales;
}

bool is_valid(const IntegerMatmul& m) {
    return positive(m.tokens, m.outputs) && is_valid(m.sizes) && m.sizes.left * m.sizes.right <= kMaxIntegerInputs &&
           is_rounding(m.bits, m.clip) && m.x && m.factors && m.weight && m.y;
}

bool is_valid(const Panel& p) {
    return positive(p.problems, p.channels, p.columns, p.max_code) && p.dtype == DType::kFloat32 && p.aim && p.error &&
           p.feedback;
}

bool is_valid(const Sampling& s) {
    const bool lists = (s.text || s.text_slots == 0) && (s.pages || s.page_count == 0) &&
                       ((s.bias_tokens && s.bias_values) || s.biases == 0) && (s.masks || s.mask_count == 0);
    return positive(s.rows, s.vocabulary) && s.vocabulary <= INT32_MAX && lists && s.logits && s.settings && s.tokens;
}

bool is_valid(const Columns& c) { return positive(c.tokens, c.features) && c.y_stride >= c.features && c.x && c.y; }

class Reader {
public:
    Reader(const char* bytes, size_t size) : bytes_(bytes), left_(size) {}

    bool done() const { return left_ == 0; }

    template <class T>
    bool read(T& value) {
        if (left_ < sizeof(T)) return false;
        std::memcpy(&value, bytes_, sizeof(T));
        bytes_ += sizeof(T);
        left_ -= sizeof(T);
        return true;
    }

private:
    const char* bytes_;
    size_t left_;
};

template <class Arguments>
Status run(Status (*kernel)(const Arguments&, int), Reader& reader, int threads) {
    Arguments arguments;
    if (!reader.read(arguments) || !is_valid(arguments.dtype) || !is_valid(arguments)) return Status::kInvalid;
    return kernel(arguments, threads);
}

Status run_next(const Kernels& kernels, Reader& reader, int threads) {
    int64_t number;
    if (!reader.read(number)) return Status::kInvalid;
    switch (number) {
        case 0: return run(kernels.w4a16, reader, threads);
        case 1: return run(kernels.rms_norm, reader, threads);
        case 2: return run(kernels.gated_activation, reader, threads);
        case 3: return run(kernels.rotate_and_cache, reader, threads);
        case 4: return run(kernels.cached_attention, reader, threads);
        case 5: return run(kernels.build_screen, reader, threads);
        case 6: return run(kernels.logits, reader, threads);
        case 7: return run(kernels.route, reader, threads);
        case 8: return run(kernels.quantized_experts, reader, threads);
        case 9: return run(kernels.add_shared_expert, reader, threads);
        case 10: return run(kernels.norm_queries_and_keys, reader, threads);
        case 11: return run(kernels.quantize_and_cache, reader, threads);
        case 12: return run(kernels.transform_tokens, reader, threads);
        case 13: return run(kernels.quantize_tokens, reader, threads);
        case 14: return run(kernels.integer_matmul, reader, threads);
        case 15: return run(kernels.gather, reader, threads);
        case 16: return run(kernels.round_panel, reader, threads);
        case 17: return run(kernels.sample, reader, threads);
        case 18: return run(kernels.copy_columns, reader, threads);
        default: return Status::kInvalid;
    }
}

}  // namespace

Status run_launches(const Kernels& kernels, const char* bytes, size_t size, int threads) {
    Status status = threads > 0 ? Status::kOk : Status::kInvalid;
    for (Reader reader(bytes, size); status == Status::kOk && !reader.done();) {
        status = run_next(kernels, reader, threads);
    }
    return status;
}

}  // namespace awq
