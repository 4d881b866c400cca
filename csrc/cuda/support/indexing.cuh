// Turning one running number into coordinates.
#pragma once

#include "cuda/support/warp.cuh"

namespace torchroi {
namespace {

// Takes the fastest-changing coordinate, which has `count` values, off `number`.
TORCHROI_DEVICE int64_t take_coordinate(int64_t& number, int64_t count) {
  const int64_t coordinate = number % count;
  number /= count;
  return coordinate;
}

// A count that many threads divide by. A GPU has no integer division, so this multiplies by the
// inverse, which is exact while the dividend times the count is under 2^31.
struct Divisor {
  int value;
  unsigned inverse;

  static TORCHROI_DEVICE Divisor of(int value) { return {value, (1u << 31) / value + 1}; }
};

TORCHROI_DEVICE int take_coordinate(int& number, Divisor count) {
  const int quotient = int(__umulhi(2 * number, count.inverse));
  const int coordinate = number - quotient * count.value;
  number = quotient;
  return coordinate;
}

}  // namespace
}  // namespace torchroi
