#include "simd/isa.h"

namespace headlong::HEADLONG_ISA {

#define HEADLONG_NAME(Arguments, name) name,
extern const Isa isa = {HEADLONG_SIMD_OPS(HEADLONG_NAME)};

}  // namespace headlong::HEADLONG_ISA
