// Backward pooling. A task owns a band of rows in some blocks of channels, adds up the RoIs that
// reach it in a fixed order and writes it once: no atomics, and the same sums with any thread
// count.
#pragma once

#include "cpu/roi/roi_cover.h"

namespace torchroi {
namespace {

template <class T>
struct Band {
  Vec<T>* sums;  // [rows][width][vectors of channels]
  Span rows;
  int width;
};

// `Spreader` provides what Cover needs of a plan, State and cycles(roi) as a Pooler does, and
// spread<Vectors>(roi, next_roi, channels, band, state), which adds one RoI's gradient to a band.
template <class T, class Spreader>
class RoiBands {
 public:
  RoiBands(const RoiProblem& problem, const Spreader& spreader)
      : problem_(problem), layout_(spreader.layout), spreader_(spreader) {}

  void run(Runtime& runtime) {
    double cycles = 0;
    for (int64_t roi = 0; roi < problem_.roi_count; ++roi) cycles += spreader_.cycles(roi);
    for (int level = 0; level < problem_.level_count; ++level) cycles += 2.0 * pixels(level);
    const int threads = threads_for(runtime, cycles * vectors_for<T>(problem_.channels));
    const int64_t taken = channels_in_task(), blocks = ceil_div(problem_.channels, taken);
    plan(threads == 1 ? 1 : ceil_div(4 * threads, blocks * problem_.images));
    for (int level = 0; level < problem_.level_count; ++level) {
      fault_in(runtime, threads, problem_.levels[level].data, bytes(level));
    }
    run_tasks_with<State>(runtime, threads, strips_.size() * blocks,
                          [&](int64_t task, State& state) {
                            const int64_t first = task % blocks * taken;
                            run_band(strips_[task / blocks],
                                     {first, minimum(taken, problem_.channels - first)}, state);
                            finish_streaming();
                          });
  }

 private:
  static constexpr int64_t kBandBytes = 2 << 20;

  // A band's rows in every channel, and the RoIs that reach them.
  struct Strip {
    int level;
    int64_t image;
    Span rows;
    int64_t begin, end;  // in rois_
  };
  struct State {
    typename Spreader::State spreader;
    Scratch<Vec<T>> sums;
    const Strip* covered = nullptr;  // A thread often takes several blocks of one strip.
    Cover<T> cover;
    Scratch<int> steps;
  };

  int64_t pixels(int level) const {
    return problem_.images * problem_.levels[level].height * problem_.levels[level].width;
  }

  int64_t bytes(int level) const {
    return pixels(level) * problem_.channels * element_bytes(problem_.levels[level].dtype);
  }

  // Streaming one short piece of each pixel is slow, so large channels-last maps take several.
  // Pixels that are not whole cache lines of T are not streamed, and would lose by it.
  int64_t channels_in_task() const {
    constexpr int kBlocksInRun = std::min(4, 256 / int(kBlockVectors * kVectorBytes));
    const FeatureMap& map = problem_.levels[0];
    const bool in_pieces = map.channel_stride == 1 && bytes(0) >= kStreamedBytes &&
                           map.dtype == kDType<T> &&
                           problem_.channels * sizeof(T) % kCacheLine == 0;
    return kBlockChannels<T> * (in_pieces ? kBlocksInRun : 1);
  }

  void plan(int64_t least_bands) {
    const int64_t pixel_bytes =
        kVectorBytes * minimum(kBlockVectors, vectors_for<T>(problem_.channels));
    auto group = layout_.groups.begin();
    for (int level = 0; level < problem_.level_count; ++level) {
      const FeatureMap& map = problem_.levels[level];
      const int64_t bands =
          maximum(least_bands, ceil_div(pixel_bytes * map.width * map.height, kBandBytes));
      const int band_rows = int(ceil_div(map.height, bands));
      for (int64_t image = 0; image < problem_.images; ++image) {
        const bool has_rois =
            group != layout_.groups.end() && group->level == level && group->image == image;
        for (int y = 0; y < map.height; y += band_rows) {
          const int64_t begin = rois_.size();
          Strip strip{level, image, {y, minimum(y + band_rows, map.height)}, begin, begin};
          if (has_rois) collect(*group, strip);
          strips_.push_back(strip);
        }
        group += has_rois;
      }
    }
  }

  void collect(const RoiLayout::Group& group, Strip& strip) {
    for (int64_t i = group.begin; i < group.end; ++i) {
      const Footprint& footprint = layout_.footprints[layout_.roi(i)];
      if (footprint.rows.begin >= strip.rows.end) break;
      if (!footprint.rows.overlaps(strip.rows)) continue;
      rois_.push_back(layout_.roi(i));
      ++strip.end;
    }
  }

  void run_band(const Strip& strip, Channels channels, State& state) const {
    const FeatureMap& map = problem_.levels[strip.level];
    const int64_t band_pixels = int64_t(strip.rows.size()) * map.width;
    Matrix whole = map_matrix(map, strip.image, channels, strip.rows.begin, 0, band_pixels);
    whole.streamed = bytes(strip.level) >= kStreamedBytes;
    if (strip.begin == strip.end) return fill_zeros(whole);
    Cover<T>& cover = state.cover;
    if (std::exchange(state.covered, &strip) != &strip) {
      cover.find(spreader_, &rois_[strip.begin], strip.end - strip.begin, strip.rows, map.width,
                 state.steps);
    }
    const int all_vectors = vectors_for<T>(channels.count);
    Vec<T>* const all_sums = state.sums.reserve(band_pixels * all_vectors);
    const auto for_each_block = [&](const auto& visit) {
      for (int64_t done = 0; done < channels.count; done += kBlockChannels<T>) {
        const Channels block{channels.first + done,
                             minimum<int64_t>(kBlockChannels<T>, channels.count - done)};
        visit(block, all_sums + done / kLanes<T> * band_pixels, vectors_for<T>(block.count));
      }
    };
    // A mostly untouched band is cleared where it lies, and only its touched runs are transposed.
    // That writes those twice, which matters less the fewer lanes hold a channel.
    const bool sparse =
        cover.pixels * (1 + 7.0 * channels.count / (all_vectors * kLanes<T>)) < band_pixels;
    const auto for_each_run = [&](const auto& visit) {
      if (!sparse) return visit(0, band_pixels);
      for (const auto& run : cover.runs)
        visit(int64_t(run.row - strip.rows.begin) * map.width + run.columns.begin,
              run.columns.size());
    };
    for_each_block([&](Channels block, Vec<T>* sums, int vectors) {
      for_each_run([&](int64_t pixel, int64_t count) {
        memset(sums + pixel * vectors, 0, count * vectors * kVectorBytes);
      });
      visit_block_width<T>(block, [&](auto width) {
        for (int64_t i = strip.begin; i < strip.end; ++i) {
          spreader_.template spread<decltype(width)::value>(
              rois_[i], rois_[minimum(i + 1, strip.end - 1)], block, {sums, strip.rows, map.width},
              state.spreader);
        }
      });
    });
    if (sparse) fill_zeros(whole);
    // Blocks take turns, so that the pieces of a pixel reach memory together.
    const int64_t turn = all_vectors > kBlockVectors && map.channel_stride == 1 ? 8 : band_pixels;
    for_each_run([&](int64_t pixel, int64_t count) {
      for (const int64_t end = pixel + count; pixel < end; pixel += turn) {
        for_each_block([&](Channels block, const Vec<T>* sums, int vectors) {
          Matrix target = map_matrix(map, strip.image, block, strip.rows.begin, int(pixel),
                                     minimum(turn, end - pixel));
          target.streamed = whole.streamed && !sparse;
          store_columns<T>(sums + pixel * vectors, target);
        });
      }
    });
  }

  const RoiProblem& problem_;
  const RoiLayout& layout_;
  const Spreader& spreader_;
  std::vector<Strip> strips_;
  std::vector<uint32_t> rois_;
};

}  // namespace
}  // namespace torchroi
