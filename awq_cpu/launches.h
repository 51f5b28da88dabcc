// Runs kernels from their description in bytes. An eager call is one launch, and a tape is many, end to end.
#pragma once

#include <cstddef>

#include "kernels.h"

namespace awq {

// A launch is an int64, its kernel's place in Kernels, and then that kernel's struct. Stops at the first that fails.
Status run_launches(const Kernels& kernels, const char* bytes, size_t size, int threads);

}  // namespace awq
