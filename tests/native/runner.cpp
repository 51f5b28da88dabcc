// Usage: runner [INSTRUCTION_SET]. Prints the instruction set, by default the one that the dispatcher picks, on one
// line. Then it answers requests from stdin, each a Request followed by x, the packed weight and the bias, with y.
#include <cstdio>
#include <cstring>
#include <vector>

#include "dispatch.h"

namespace {

struct Request {
    int64_t tokens, outputs, inputs, group_size, dtype, threads;
    int64_t x_bytes, weight_bytes, bias_bytes, y_bytes;
};

// Exactly that long, so that ASan sees a read past the end. Empty if the input ends first.
std::vector<char> read_bytes(int64_t count) {
    std::vector<char> bytes(count);
    if (count > 0 && std::fread(bytes.data(), count, 1, stdin) != 1) return {};
    return bytes;
}

}  // namespace

int main(int argc, char** argv) {
    const awq::InstructionSet* chosen = awq::best_instruction_set(nullptr);
    for (const awq::InstructionSet& set : awq::built_instruction_sets()) {
        if (argc > 1 && std::strcmp(argv[1], set.name) == 0) chosen = &set;
    }
    std::puts(chosen->name);

    for (Request r; std::fflush(stdout) == 0 && std::fread(&r, sizeof(r), 1, stdin) == 1;) {
        const std::vector<char> x = read_bytes(r.x_bytes);
        const std::vector<char> weight = read_bytes(r.weight_bytes);
        const std::vector<char> bias = read_bytes(r.bias_bytes);
        std::vector<char> y(r.y_bytes, '\xFF');  // NaN, where the kernel fails to write
        const awq::Matmul matmul{x.data(),
                                 reinterpret_cast<const int32_t*>(weight.data()),
                                 bias.empty() ? nullptr : bias.data(),
                                 y.data(),
                                 r.tokens,
                                 r.outputs,
                                 r.inputs,
                                 r.group_size,
                                 static_cast<awq::DType>(r.dtype)};
        if (chosen->kernels->w4a16(matmul, static_cast<int>(r.threads)) != awq::Status::kOk) return 1;
        std::fwrite(y.data(), y.size(), 1, stdout);
    }
    return 0;
}
