#include "isa/neon.h"

namespace awq {

const Kernels kNeonKernels = kernels_for<Neon>();

}  // namespace awq
