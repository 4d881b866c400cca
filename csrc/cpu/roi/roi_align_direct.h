// RoIAlign and its gradient, a sample at a time. See Note [Direct pooling].
#pragma once

#include "cpu/roi/roi_direct.h"
#include "cpu/roi/roi_scatter.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

// An axis's samples, bin by bin. Merging them into taps would take branches that cannot be
// predicted.
template <class T>
class AxisSamples {
 public:
  struct Sample {
    int64_t low, high;  // pixels, times the stride
    T low_weight, high_weight;
  };
  struct Bin {
    const Sample *first, *last;

    const Sample* begin() const { return first; }
    const Sample* end() const { return last; }
  };

  TORCHROI_INLINE void place(const SampledAxis<T> axis, bool finite, int64_t stride) {
    const T share = T(1) / axis.samples;
    int* starts = starts_.reserve(axis.bins + 1);
    int count = 0;
    for (int bin = 0; bin < axis.bins; ++bin) {
      starts[bin] = count;
      const auto run = axis.samples_to_visit(bin);
      if (count + run.count > int64_t(samples_.size()))
        samples_.resize(2 * int64_t(count + run.count));
      for (int i = 0; i < run.count; ++i) {
        const T position = run.position(run.ordinal(i));
        const auto [pixel, fraction] = axis.sample_at(position);
        // A pixel of weight zero is not read, in case it is infinite. The other is read twice.
        const bool between = fraction != 0;
        const T high = between ? fraction : T(0.5);
        samples_[count] = {pixel * stride, (pixel + between) * stride, (1 - high) * share,
                           high * share};
        count += finite & axis.counts(position);
      }
    }
    starts[axis.bins] = count;
  }

  TORCHROI_INLINE Bin operator[](int bin) const {
    return {samples_.data() + starts_[bin], samples_.data() + starts_[bin + 1]};
  }

 private:
  Scratch<int> starts_;
  std::vector<Sample> samples_;
};

template <class T>
class DirectSamples {
 public:
  TORCHROI_INLINE void place(const PlacedRoi<T, SampledAxis<T>>& placed, const FeatureMap& map) {
    finite_ = placed.roi.finite;
    y_.place(placed.y, finite_, map.row_stride), x_.place(placed.x, finite_, map.column_stride);
  }

  template <class S>
  TORCHROI_INLINE void pool(const RoiAlignProblem& problem, const S* plane, int64_t,
                            OutputRun<T>& outputs) const {
    for (int row = 0; row < problem.bin_rows; ++row) {
      const auto ys = y_[row];
      for (int column = 0; column < problem.bin_columns; ++column) {
        const auto xs = x_[column];
        T sum = finite_ ? T(0) : T(NAN);
        for (const auto& y : ys) {
          const S *upper = plane + y.low, *lower = plane + y.high;
          T above = 0, below = 0;
          for (const auto& x : xs) {
            above += x.low_weight * load_one<T>(upper + x.low) +
                     x.high_weight * load_one<T>(upper + x.high);
            below += x.low_weight * load_one<T>(lower + x.low) +
                     x.high_weight * load_one<T>(lower + x.high);
          }
          sum += y.low_weight * above + y.high_weight * below;
        }
        outputs.push(sum);
      }
    }
  }

  // `block` holds every pixel.
  template <class S>
  void add(const RoiAlignProblem& problem, const ScatterBlock& block, const S* grad) {
    const Pooled& layout = problem.pooled;
    FeatureMap sums{};
    sums.column_stride = block.sums.column_stride;
    sums.row_stride = sums.column_stride * problem.levels[0].width;
    for (int64_t i = 0; i < block.roi_count; ++i) {
      place(place_roi<T>(problem, block.rois[i]), sums);
      for (int64_t channel = 0; channel < block.channels.count; ++channel) {
        spread(problem,
               grad + block.rois[i] * layout.roi_stride +
                   (block.channels.first + channel) * layout.channel_stride,
               static_cast<T*>(block.sums.data) + channel * block.sums.row_stride);
      }
    }
  }

 private:
  template <class S>
  TORCHROI_INLINE void spread(const RoiAlignProblem& problem, const S* grad, T* plane) const {
    for (int row = 0; row < problem.bin_rows; ++row) {
      const auto ys = y_[row];
      for (int column = 0; column < problem.bin_columns;
           ++column, grad += problem.pooled.bin_stride) {
        const auto xs = x_[column];
        const T value = load_one<T>(grad);
        for (const auto y : ys) {
          T *upper = plane + y.low, *lower = plane + y.high;
          const T above = y.low_weight * value, below = y.high_weight * value;
          for (const auto x : xs) {
            upper[x.low] += x.low_weight * above, upper[x.high] += x.high_weight * above;
            lower[x.low] += x.low_weight * below, lower[x.high] += x.high_weight * below;
          }
        }
      }
    }
  }

  AxisSamples<T> y_, x_;
  bool finite_ = false;
};

template <class T>
struct AlignWork {
  double sides, bins, samples;
  double pixels;  // in reach
  double cells;   // that a planned RoI blends

  explicit AlignWork(const PlacedRoi<T, SampledAxis<T>>& placed) {
    const SampledAxis<T>&y = placed.y, &x = placed.x;
    const double height = y.reach().size(), width = x.reach().size();
    const double down = double(y.bins) * y.samples, across = double(x.bins) * x.samples;
    sides = y.bins + x.bins, bins = double(y.bins) * x.bins, samples = down * across;
    pixels = height * width;
    cells = minimum(2 * down, height + 2 * y.bins) * minimum(2 * across, width);
  }
};

// Both return false, having done nothing, if a plan would be quicker.
template <class T>
bool align_directly(const RoiAlignProblem& problem, Runtime& runtime) {
  if (problem.moving_axis != MovingAxis::None) return false;
  const RoiCycles cycles = mean_cycles<T>(problem, [&](const auto& placed) {
    const AlignWork<T> work(placed);
    return RoiCycles{
        85 + 25 * work.sides + problem.channels * (10 + 4 * work.bins + 4 * work.samples),
        260 + 57 * work.sides +
            vectors_for<T>(problem.channels) * (85 + work.bins + 2 * work.cells)};
  });
  if (cycles.favour_direct()) pool_directly<T, DirectSamples<T>>(problem, runtime, cycles.direct);
  return cycles.favour_direct();
}

template <class T>
bool spread_directly(const RoiAlignProblem& problem, Runtime& runtime) {
  using Scatter = RoiScatter<T, RoiAlignProblem, DirectSamples<T>>;
  if (problem.level_count > 1 || problem.roi_count == 0 || !Scatter::takes_whole_planes(problem))
    return false;
  const FeatureMap& map = problem.levels[0];
  const double narrowed =
      map.dtype == kDType<T> ? 0 : double(problem.images) * map.height * map.width;
  const RoiCycles cycles = mean_cycles<T>(problem, [&](const auto& placed) {
    const AlignWork<T> work(placed);
    // Adds to one pixel wait for each other.
    const double adds = work.samples * (6 + 20 / work.pixels);
    return RoiCycles{
        60 + 25 * work.sides +
            problem.channels * (6 + 5 * work.bins + adds + 0.4 * narrowed / problem.roi_count),
        250 + 36 * work.sides +
            vectors_for<T>(problem.channels) * (30 + 10 * work.bins + 7 * work.cells)};
  });
  if (cycles.favour_direct()) Scatter(problem).run(runtime, cycles.direct);
  return cycles.favour_direct();
}

}  // namespace
}  // namespace torchroi
