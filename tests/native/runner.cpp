// Usage: runner [INSTRUCTION_SET]. Prints the instruction set, by default the one that the dispatcher picks, on one
// line. Then it answers requests from stdin. A request is the number of threads, that of the tensors, one launch, and
// its tensors. Each of these blocks of bytes starts with its size. The answer is the tensors' bytes after the launch.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "dispatch.h"
#include "launches.h"

namespace {

int64_t read_number() {
    int64_t number;
    if (std::fread(&number, sizeof(number), 1, stdin) != 1) std::exit(0);
    return number;
}

// Exactly that long, so that ASan sees an access past the end.
std::vector<char> read_block() {
    std::vector<char> bytes(read_number());
    if (!bytes.empty() && std::fread(bytes.data(), bytes.size(), 1, stdin) != 1) std::exit(1);
    return bytes;
}

}  // namespace

int main(int argc, char** argv) {
    const awq::InstructionSet* chosen = awq::best_instruction_set(nullptr);
    for (const awq::InstructionSet& set : awq::built_instruction_sets()) {
        if (argc > 1 && std::strcmp(argv[1], set.name) == 0) chosen = &set;
    }
    std::puts(chosen->name);

    while (std::fflush(stdout) == 0) {
        const int threads = static_cast<int>(read_number());
        std::vector<std::vector<char>> tensors(read_number());
        std::vector<char> launch = read_block();
        char* field = launch.data();
        for (std::vector<char>& tensor : tensors) {
            tensor = read_block();
            const void* address = tensor.empty() ? nullptr : tensor.data();
            std::memcpy(field += sizeof(address), &address, sizeof(address));  // they follow the kernel's number
        }
        if (awq::run_launches(*chosen->kernels, launch.data(), launch.size(), threads) != awq::Status::kOk) return 1;
        for (const std::vector<char>& tensor : tensors) {
            if (!tensor.empty()) std::fwrite(tensor.data(), tensor.size(), 1, stdout);
        }
    }
    return 1;
}
