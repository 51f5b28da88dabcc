#include "isa/avx512.h"

namespace awq {

const Kernels kAvx512Kernels = kernels_for<Avx512>();

}  // namespace awq
