#include "launches.h"

#include <cstring>

#include "gemm/layout.h"

namespace awq {
namespace {

static_assert(sizeof(void*) == sizeof(int64_t));

// awq.ops has checked the tensors. These checks keep a mistake there from becoming a crash.
template <class... Sizes>
bool positive(Sizes... sizes) {
    return ((sizes > 0) && ...);
}

bool is_valid(DType dtype) { return dtype >= DType::kFloat32 && dtype <= DType::kFloat16; }

bool is_valid(const Matmul& m) {
    if (!positive(m.tokens, m.outputs, m.inputs, m.group_size)) return false;
    const bool grouped = m.group_size == m.inputs || (m.group_size % kChunk == 0 && m.inputs % m.group_size == 0);
    return grouped && m.x && m.weight && m.y;
}

bool is_valid(const Norm& n) { return positive(n.tokens, n.features) && n.x && n.weight && n.y; }

bool is_valid(const Activation& a) { return positive(a.tokens, a.features) && a.gate_up && a.y; }

bool is_valid(const Rotary& r) {
    const bool cache = r.heads.slots == 0 || (r.keys && r.values);
    return positive(r.tokens, r.heads.queries, r.heads.keys, r.known_positions, r.rotated) &&
           r.rotated <= r.heads.size && cache && r.qkv && r.positions && r.slots && r.cos_sin && r.q;
}

bool is_valid(const Attention& a) {
    return positive(a.tokens, a.heads.queries, a.heads.keys, a.heads.size, a.heads.slots, a.sequences) &&
           a.heads.queries % a.heads.keys == 0 && a.q && a.keys && a.values && a.query_starts && a.key_starts &&
           a.key_lengths && a.y;
}

bool is_valid(const Screen& s) { return positive(s.outputs, s.inputs) && s.weight && s.rows; }

bool is_valid(const Logits& l) {
    const bool screened = l.top == 0 || (l.top > 0 && l.top <= l.head.outputs && l.head.rows);
    return positive(l.tokens, l.head.outputs, l.head.inputs) && screened && is_valid(l.head.dtype) && l.head.weight &&
           l.x && l.y;
}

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
