#include "dispatch.h"

#include <cctype>
#include <iterator>

#if defined(__x86_64__) || defined(_M_X64)
#define AWQ_X86_64
#if defined(_MSC_VER)
#include <immintrin.h>
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#elif defined(__aarch64__) || defined(_M_ARM64)
#define AWQ_ARM64
#if defined(_WIN32)
#include <windows.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif
#endif

namespace awq {
namespace {

bool always() { return true; }

#if defined(AWQ_X86_64)

struct Registers {
    uint32_t eax, ebx, ecx, edx;
};

#if defined(_MSC_VER)
Registers cpuid(int leaf) {
    int r[4];
    __cpuidex(r, leaf, 0);
    return {uint32_t(r[0]), uint32_t(r[1]), uint32_t(r[2]), uint32_t(r[3])};
}

uint32_t state_saved_by_os() { return static_cast<uint32_t>(_xgetbv(0)); }
#else
Registers cpuid(int leaf) {
    Registers r;
    __cpuid_count(leaf, 0, r.eax, r.ebx, r.ecx, r.edx);
    return r;
}

uint32_t state_saved_by_os() {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// Each test covers all that the compiler may emit under the file's flags, which for MSVC is more than it is asked for.
bool has_avx2() {
    constexpr uint32_t kFma = 1u << 12, kOsXsave = 1u << 27, kAvx = 1u << 28;  // leaf 1, ecx
    constexpr uint32_t kBmi1 = 1u << 3, kAvx2 = 1u << 5, kBmi2 = 1u << 8;      // leaf 7, ebx
    constexpr uint32_t kYmmState = 0x06;
    return cpuid(0).eax >= 7 && has_all(cpuid(1).ecx, kFma | kOsXsave | kAvx) &&
           has_all(cpuid(7).ebx, kBmi1 | kAvx2 | kBmi2) && has_all(state_saved_by_os(), kYmmState);
}

bool has_avx512() {
    constexpr uint32_t kF = 1u << 16, kDq = 1u << 17, kCd = 1u << 28, kBw = 1u << 30, kVl = 1u << 31;  // leaf 7, ebx
    constexpr uint32_t kZmmState = 0xE0;
    return has_avx2() && has_all(cpuid(7).ebx, kF | kDq | kCd | kBw | kVl) && has_all(state_saved_by_os(), kZmmState);
}

bool has_avx512_vnni() {
    constexpr uint32_t kVnni = 1u << 11;  // leaf 7, ecx
    return has_avx512() && has_all(cpuid(7).ecx, kVnni);
}

#elif defined(AWQ_ARM64)

bool has_dotprod() {
#if defined(__APPLE__)
    return true;  // from the M1 on
#elif defined(_WIN32)
    constexpr DWORD kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older SDKs lack
    return IsProcessorFeaturePresent(kDotProduct);
#elif defined(__linux__)
    constexpr unsigned long kDotProduct = 1ul << 20;  // HWCAP_ASIMDDP, which older C libraries lack
    return getauxval(AT_HWCAP) & kDotProduct;
#else
    return false;
#endif
}

#endif

constexpr InstructionSet kInstructionSets[] = {
    {"portable", always, &kPortableKernels},
#if defined(AWQ_X86_64)
    {"avx2", has_avx2, &kAvx2Kernels},
    {"avx512", has_avx512, &kAvx512Kernels},
    {"avx512-vnni", has_avx512_vnni, &kAvx512VnniKernels},
#elif defined(AWQ_ARM64)
    {"neon", always, &kNeonKernels},
    {"neon-dotprod", has_dotprod, &kNeonDotprodKernels},
#endif
};

// Consumes the text up to its next letter or digit, and returns that in lower case, or 0 at the end.
int next_character(const char*& text) {
    while (*text) {
        const unsigned char character = *text++;
        if (!std::isspace(character) && !std::ispunct(character)) return std::tolower(character);
    }
    return 0;
}

bool same_name(const char* a, const char* b) {
    while (true) {
        const int character = next_character(a);
        if (character != next_character(b)) return false;
        if (character == 0) return true;
    }
}

}  // namespace

InstructionSets built_instruction_sets() { return {std::begin(kInstructionSets), std::end(kInstructionSets)}; }

const InstructionSet* best_instruction_set(const char* cap) {
    const bool capped = cap && !same_name(cap, "");
    const InstructionSet* best = nullptr;
    for (const InstructionSet& set : kInstructionSets) {
        if (set.runs_here()) best = &set;
        if (capped && same_name(cap, set.name)) return best;
    }
    return capped ? nullptr : best;
}

}  // namespace awq
