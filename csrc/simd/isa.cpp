#include "simd/isa.h"

namespace headlong::HEADLONG_ISA {

extern const Isa isa = {pack,      embed,       linear,     adapt,         rms_norm, gated_silu,      rotate_and_cache,
                        attention, apply_rules, find_bands, expose_scores, sample,   list_candidates, top_logprobs};

}  // namespace headlong::HEADLONG_ISA
