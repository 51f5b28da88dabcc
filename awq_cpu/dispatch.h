// The instruction sets in this build, and which of them this CPU can run.
#pragma once

#include "kernels.h"

namespace awq {

struct InstructionSet {
    const char* name;
    bool (*runs_here)();
    const Kernels* kernels;
};

struct InstructionSets {
    const InstructionSet* first;
    const InstructionSet* last;

    const InstructionSet* begin() const { return first; }
    const InstructionSet* end() const { return last; }
};

// Slowest first. The first runs everywhere, and a CPU that runs one runs all before it.
InstructionSets built_instruction_sets();

// The fastest that runs here, going no further than the one named `cap`. Null or blank sets no cap. Letter case and
// punctuation don't count, so "AVX-512" names "avx512". Returns null if the name is unknown.
const InstructionSet* best_instruction_set(const char* cap);

}  // namespace awq
