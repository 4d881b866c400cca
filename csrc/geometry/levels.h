// Which level of a feature pyramid a box is pooled from.
//
// A box of area A wants level floor(canonical_level + log2(sqrt(A) / canonical_scale) + 1e-6), and
// takes the nearest one present, a map's level being -log2 of its scale. Logarithms round
// differently on different devices, so the host turns that rule into one area for each map. A box
// then takes the map with the highest of those that its own area reaches.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace torchroi {

// The least area of a box that takes the map of `scale`, rather than the next finer of `scales`.
inline double area_past_finer_level(double scale, const std::vector<double>& scales,
                                    double canonical_scale, double canonical_level) {
  double finer = INFINITY;
  for (const double other : scales) {
    if (other > scale) finer = std::min(finer, other);
  }
  if (finer == INFINITY) return 0;
  // The first whole level past the midpoint of the two maps'.
  const double first_level = std::floor(-(std::log2(scale) + std::log2(finer)) / 2) + 1;
  const double side = canonical_scale * std::exp2(first_level - canonical_level - 1e-6);
  return std::max(side * side, std::numeric_limits<double>::min());
}

// The same, or NaN for a map that no box takes. Maps less than a whole level apart can share an
// area, and then the coarsest of them is the nearest to all of its boxes.
inline double level_min_area(double scale, const std::vector<double>& scales,
                             double canonical_scale, double canonical_level) {
  const auto area_of = [&](double of) {
    return area_past_finer_level(of, scales, canonical_scale, canonical_level);
  };
  const double area = area_of(scale);
  const auto takes_over = [&](double other) { return other < scale && area_of(other) == area; };
  return std::any_of(scales.begin(), scales.end(), takes_over) ? NAN : area;
}

}  // namespace torchroi
