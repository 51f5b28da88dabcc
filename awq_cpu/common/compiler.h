// Compiler hints and small helpers for the kernels.
//
// The kernel headers are compiled once per instruction set. A linker keeps one copy of an inline function with
// external linkage, and may keep the AVX-512 one for every caller. So all that these headers define sits in an
// unnamed namespace, and they use no template of the standard library, not even std::min.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#if defined(__GNUC__) || defined(__clang__)
#define AWQ_INLINE inline __attribute__((always_inline))
#define AWQ_NOINLINE __attribute__((noinline))
#else
#include <intrin.h>
#define AWQ_INLINE __forceinline
#define AWQ_NOINLINE __declspec(noinline)
#endif

// Arrays of vectors live in registers only once the loops over them are unrolled.
#if defined(__clang__)
#define AWQ_UNROLL _Pragma("unroll")
#elif defined(__GNUC__)
#define AWQ_UNROLL _Pragma("GCC unroll 16")
#else
#define AWQ_UNROLL
#endif

// Keeps a short loop whole for the vectorizer. GCC would unroll it first, and then leave it scalar.
#if defined(__GNUC__) && !defined(__clang__)
#define AWQ_VECTORIZE _Pragma("GCC unroll 1")
#else
#define AWQ_VECTORIZE
#endif

// Has an x86 vector computed here and now. GCC would put a chain of integer sums off to its end, and spill every term.
#if defined(__GNUC__) && defined(__AVX2__)
#define AWQ_PIN(vector) __asm__("" : "+v"(vector))
#else
#define AWQ_PIN(vector)
#endif

namespace awq {
namespace {

constexpr int64_t kCacheLine = 64;  // bytes

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t clamp(int64_t a, int64_t low, int64_t high) { return greater(low, lesser(a, high)); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
AWQ_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof(to));
    return to;
}

AWQ_INLINE int32_t load_word(const void* bytes) {
    int32_t word;
    std::memcpy(&word, bytes, sizeof(word));
    return word;
}

// The address may lie outside any allocation, so it is formed as an integer.
AWQ_INLINE void prefetch(const void* base, int64_t bytes_ahead) {
    const auto* address = reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead);
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address);
#elif defined(_M_ARM64)
    __prefetch(address);
#else
    _mm_prefetch(address, _MM_HINT_T0);
#endif
}

AWQ_INLINE void prefetch_run(const void* base, int64_t bytes_ahead, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kCacheLine) prefetch(base, bytes_ahead + done);
}

// Uninitialized memory for one call, aligned to a cache line. False when the allocation failed.
template <class T>
class Scratch {
public:
    explicit Scratch(int64_t count) : memory_(std::malloc(static_cast<size_t>(count) * sizeof(T) + kCacheLine)) {}
    ~Scratch() { std::free(memory_); }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    explicit operator bool() const { return memory_ != nullptr; }
    T* data() const {
        return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_) | (kCacheLine - 1)) + 1);
    }

private:
    void* memory_;
};

}  // namespace
}  // namespace awq
