// What roi_align.cpp and roi_align_derivatives.cpp share.
#pragma once

#include "registration.h"

namespace torchroi {

// Every RoIAlign kernel op ends with these arguments. `op` is the public name, for messages.
constexpr char kAlignOptions[] =
    "int[2] output_size, float[] scales, int sampling_ratio, bool aligned, float canonical_scale, "
    "float canonical_level, str op";
constexpr size_t kAlignOptionCount = 7;

extern const Derivative kAlignDerivative, kAlignBackwardDerivative;

}  // namespace torchroi
