// RoIAlign's samples along one axis, bin by bin, for the direct routes. They are not merged into
// taps, because that takes branches that cannot be predicted.
#pragma once

#include "cpu/roi/views.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

template <class T>
class AxisSamples {
 public:
  struct Sample {
    int64_t low, high;  // the two pixels, times the stride
    T low_weight, high_weight;
  };

  // A RoI that is not `finite` gets no samples.
  TORCHROI_INLINE void place(const SampledAxis<T> axis, bool finite, int64_t stride) {
    const T share = T(1) / axis.samples;
    int* starts = starts_.reserve(axis.bins + 1);
    int count = 0;
    for (int bin = 0; bin < axis.bins; ++bin) {
      starts[bin] = count;
      const auto run = axis.samples_to_visit(bin);
      const int64_t most = count + run.count;
      if (most > int64_t(samples_.size())) samples_.resize(2 * most);
      for (int i = 0; i < run.count; ++i) {
        const T position = run.position(run.ordinal(i));
        auto sample = axis.sample_at(position);
        // A pixel of weight zero is not read, in case it is infinite. The other is read twice.
        const bool between = sample.fraction != 0;
        sample.fraction = between ? sample.fraction : T(0.5);
        samples_[count] = {sample.pixel * stride, (sample.pixel + between) * stride,
                           sample.weight(share), sample.next_weight(share)};
        count += finite & axis.counts(position);
      }
    }
    starts[axis.bins] = count;
  }

  TORCHROI_INLINE Slice<Sample> of(int bin) const {
    return {samples_.data() + starts_[bin], samples_.data() + starts_[bin + 1]};
  }

 private:
  Scratch<int> starts_;
  std::vector<Sample> samples_;
};

}  // namespace
}  // namespace torchroi
