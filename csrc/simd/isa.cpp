#include "simd/isa.h"

namespace headlong::HEADLONG_ISA {

extern const Isa isa = {pack, embed, linear, rms_norm, gated_silu, rotate_and_cache, attention, sample, top_logprobs};

}  // namespace headlong::HEADLONG_ISA
