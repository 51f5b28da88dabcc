// A layer's quantized experts, in two parallel passes however many are in use. Each task runs the dense matmul by itself.
//
// The tokens' choices are sorted by expert, and cut into blocks. In the first pass a task is one of those by a block
// of gate and up's outputs, with the activation. In the second it is a block of y's outputs, for all tokens in turn: so
// no two tasks add to the same output, and the order of each sum doesn't depend on the threads.
#pragma once

#include "elementwise/activation.h"
#include "gemm/w4a16.h"

namespace awq {
namespace {

// Some of one expert's choices, as a run of the sorted ones.
struct ExpertBlock {
    int64_t expert;
    int64_t first;
    int64_t count;
};

class SortedChoices {
public:
    explicit SortedChoices(const Experts& e)
        : choices_(e.tokens * e.top_k), blocks_(e.experts + e.tokens * e.top_k / kMaxBlockTokens) {
        const int64_t count = e.tokens * e.top_k;
        const Scratch<int32_t> indices(count);  // read once: another thread may be writing to the caller's
        const Scratch<int64_t> places(e.experts);
        if (!choices_ || !blocks_ || !indices || !places) return;
        std::memcpy(indices.data(), e.indices, count * sizeof(int32_t));
        const auto for_each_known = [&](const auto& body) {
            for (int64_t choice = 0; choice < count; ++choice) {
                if (const int64_t i = indices.data()[choice]; i >= 0 && i < e.experts) body(choice, places.data()[i]);
            }
        };

        std::memset(places.data(), 0, e.experts * sizeof(int64_t));
        for_each_known([](int64_t, int64_t& tally) { ++tally; });
        for (int64_t expert = 0; expert < e.experts; ++expert) {
            const int64_t tally = places.data()[expert];
            places.data()[expert] = known;
            add_blocks(expert, tally);
        }
        for_each_known([&](int64_t choice, int64_t& place) { choices_.data()[place++] = choice; });
        is_whole_ = true;
    }

    explicit operator bool() const { return is_whole_; }
    const ExpertBlock& block(int64_t index) const { return blocks_.data()[index]; }
    const int64_t* choices_of(const ExpertBlock& block) const { return choices_.data() + block.first; }

    int64_t known = 0;  // choices that name an expert
    int64_t block_count = 0;
    int64_t longest_block = 0;

private:
    void add_blocks(int64_t expert, int64_t tally) {
        for (int64_t parts = ceil_div(tally, kMaxBlockTokens); parts > 0; --parts) {
            const int64_t count = ceil_div(tally, parts);
            blocks_.data()[block_count++] = {expert, known, count};
            longest_block = greater(longest_block, count);
            known += count;
            tally -= count;
        }
    }

    const Scratch<int64_t> choices_;  // each is token * top_k + its place among the token's
    const Scratch<ExpertBlock> blocks_;
    bool is_whole_ = false;
};

// The experts' matrices of one kind, each cut into blocks of outputs, enough to give all threads as many tasks.
class OutputBlocks {
public:
    OutputBlocks(const Experts& e, const int32_t* stack, const void* biases, int64_t outputs, int64_t inputs,
                 int64_t bits, int64_t group_size, int64_t tasks_per_block, int threads)
        : whole_{nullptr, stack, biases, nullptr, 0, outputs, inputs, bits, group_size, e.dtype, e.rounds_inputs},
          layout_(whole_),
          units_(ceil_div(outputs, kUnit)) {
        const int64_t tasks = round_up(tasks_per_block * ceil_div(outputs, kMaxBlockOutputs), threads);
        count = lesser(units_, ceil_div(tasks, tasks_per_block));
        widest = ceil_div(units_, count) * kUnit;
    }

    int64_t first_output(int64_t output_block) const {
        return lesser(units_ * output_block / count * kUnit, whole_.outputs);
    }
    int64_t width(int64_t output_block) const { return first_output(output_block + 1) - first_output(output_block); }

    // From x [block.count, inputs] to y [block.count, the output block's width].
    Matmul matmul(const ExpertBlock& block, int64_t output_block, const void* x, void* y) const {
        const int64_t panel = block.expert * layout_.panels + first_output(output_block) / kPanel;
        const int32_t* weight = whole_.weight + panel * layout_.panel_words;
        const int64_t outputs = width(output_block), first = block.expert * whole_.outputs + first_output(output_block);
        const char* bias = static_cast<const char*>(whole_.bias);
        if (bias) bias += first * size_of(whole_.dtype);
        Matmul part = whole_;
        part.x = x, part.weight = weight, part.bias = bias, part.y = y;
        part.tokens = block.count, part.outputs = outputs;
        return part;
    }

    int64_t count;
    int64_t widest;

private:
    static constexpr int64_t kUnit = 2 * kPanel;  // whole tiles on every instruction set

    Matmul whole_;
    Layout layout_;
    int64_t units_;
};

// As parallel_for, for a body that returns a Status.
template <class Body>
Status try_each(int64_t count, int threads, int64_t scratch_floats, const Body& body) {
    const Scratch<Status> results(count);
    if (!results) return Status::kOutOfMemory;
    Status status = parallel_for(count, threads, scratch_floats,
                                 [&](int64_t task, float* scratch) { results.data()[task] = body(task, scratch); });
    for (int64_t task = 0; task < count && status == Status::kOk; ++task) status = results.data()[task];
    return status;
}

// Fills `inner` [known choices, intermediate], in their sorted order.
template <class Isa>
Status gate_and_up(const Experts& e, const SortedChoices& sorted, char* inner, int threads) {
    const int64_t layers = e.activation == Activation::Kind::kRelu2 ? 1 : 2;
    const OutputBlocks output_blocks(e, e.gate_up, e.gate_up_bias, layers * e.intermediate, e.hidden, e.gate_up_bits,
                                     e.gate_up_group, sorted.block_count, threads);
    const int64_t x_floats = sorted.longest_block * e.hidden, y_floats = sorted.longest_block * output_blocks.widest;
    const int64_t token_bytes = e.hidden * size_of(e.dtype);
    const int64_t tasks = sorted.block_count * output_blocks.count;
    return try_each(tasks, threads, x_floats + y_floats, [&](int64_t task, float* scratch) {
        const ExpertBlock& block = sorted.block(task / output_blocks.count);
        const int64_t output_block = task % output_blocks.count, width = output_blocks.width(output_block);
        char *const x = reinterpret_cast<char*>(scratch), *const y = reinterpret_cast<char*>(scratch + x_floats);
        for (int64_t row = 0; row < block.count; ++row) {
            const int64_t token = sorted.choices_of(block)[row] / e.top_k;
            std::memcpy(x + row * token_bytes, static_cast<const char*>(e.x) + token * token_bytes, token_bytes);
        }
        const Status status = w4a16<Isa>(output_blocks.matmul(block, output_block, x, y), 1);
        if (status != Status::kOk) return status;

        for (int64_t row = 0; row < block.count; ++row) {
            float buffer[kMaxBlockOutputs], results[kMaxBlockOutputs];
            const float* outputs = view_floats(e.dtype, y, row * width, width, width, buffer);
            if (layers == 2) {
                activate<2>(e.activation, outputs, outputs + 1, width / 2, results);
            } else {
                for (int64_t i = 0; i < width; ++i) results[i] = relu2(outputs[i]);
            }
            const int64_t first = output_blocks.first_output(output_block) / layers;
            write_floats(e.dtype, inner, (block.first + row) * e.intermediate + first, width / layers, results);
        }
        return Status::kOk;
    });
}

template <class Isa>
Status down_and_sum(const Experts& e, const SortedChoices& sorted, const char* inner, int threads) {
    const OutputBlocks output_blocks(e, e.down, e.down_bias, e.hidden, e.intermediate, e.down_bits, e.down_group, 1,
                                     threads);
    const int64_t scratch_floats = (e.tokens + sorted.longest_block) * output_blocks.widest;
    return try_each(output_blocks.count, threads, scratch_floats, [&](int64_t output_block, float* sums) {
        const int64_t width = output_blocks.width(output_block);
        void* const y = sums + e.tokens * width;
        std::memset(sums, 0, e.tokens * width * sizeof(float));
        for (int64_t index = 0; index < sorted.block_count; ++index) {
            const ExpertBlock& block = sorted.block(index);
            const char* x = inner + block.first * e.intermediate * size_of(e.dtype);
            const Status status = w4a16<Isa>(output_blocks.matmul(block, output_block, x, y), 1);
            if (status != Status::kOk) return status;
            for (int64_t row = 0; row < block.count; ++row) {
                float buffer[kMaxBlockOutputs];
                const int64_t choice = sorted.choices_of(block)[row];
                const float weight = e.weights[choice];
                const float* output = view_floats(e.dtype, y, row * width, width, width, buffer);
                float* __restrict sum = sums + choice / e.top_k * width;
                for (int64_t i = 0; i < width; ++i) sum[i] += weight * output[i];
            }
        }
        for (int64_t token = 0; token < e.tokens; ++token) {
            const int64_t offset = token * e.hidden + output_blocks.first_output(output_block);
            write_floats(e.dtype, e.y, offset, width, sums + token * width);
        }
        return Status::kOk;
    });
}

template <class Isa>
Status quantized_experts(const Experts& e, int threads) {
    const SortedChoices sorted(e);
    const Scratch<char> inner(sorted.known * e.intermediate * size_of(e.dtype));
    if (!sorted || !inner) return Status::kOutOfMemory;
    if (sorted.known * e.intermediate * e.hidden < kMinThreadedProducts) threads = 1;
    const Status status = sorted.known ? gate_and_up<Isa>(e, sorted, inner.data(), threads) : Status::kOk;
    return status == Status::kOk ? down_and_sum<Isa>(e, sorted, inner.data(), threads) : status;
}

}  // namespace
}  // namespace awq
