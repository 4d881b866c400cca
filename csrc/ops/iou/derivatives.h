// The derivatives that have a file of their own, and what they share with their ops.
#pragma once

#include "core/registration.h"
#include "problems.h"

namespace torchroi {

extern const Derivative kSoftNmsDerivative;

extern const Derivative kIouDerivative, kIouBackwardDerivative;
IouKind parse_iou_kind(std::string_view op, std::string_view kind);

extern const Derivative kAlignDerivative, kAlignBackwardDerivative;
// Every RoIAlign kernel op ends with these arguments. `op` is the public name, for messages.
constexpr char kAlignOptions[] =
    "int[2] output_size, float[] scales, int sampling_ratio, bool aligned, float canonical_scale, "
    "float canonical_level, str op";
constexpr size_t kAlignOptionCount = 7;

}  // namespace torchroi
