// RoIAlign's planned gradient. Each map is cut into bands of rows, small enough for the cache. A
// task owns some channels of one band. It adds up the RoIs that reach the band, in the plan's
// order, and then writes it. So there are no atomics, and any thread count gives the same sums.
//
//   band 0   . A A . . .     A task of band 0 adds A, and one of band 1 adds A and B. Each adds
//            . A A . . .     only what falls in its own rows.
//   band 1   . A A . B B
//            . . . . B B
#pragma once

#include "cpu/roi/spread.h"
#include "cpu/roi/touched.h"

namespace torchroi {
namespace {

const Route kSeveralBlocksRoute("cpu_roi_several_blocks");
const Route kSparseBandRoute("cpu_roi_sparse_band");

template <class T>
class BandedGradient {
 public:
  BandedGradient(const RoiAlignProblem& problem, const TapPlan<T>& plan)
      : problem_(problem), plan_(plan), spreader_(problem, plan) {}

  void run(Runtime& runtime) {
    const Channels all{0, problem_.channels};
    double cycles = planned_cycles<T>(problem_, plan_, kAlignBackwardCosts.planned);
    for (int level = 0; level < problem_.level_count; ++level) {
      cycles += kCyclesPerBandVector * pixels(level) * vectors_for<T>(all.count);
    }
    const int threads = threads_for(runtime, cycles);
    const int64_t task_channels = blocks_in_task() * kBlockChannels<T>;
    const int64_t parts = ceil_div(all.count, task_channels);
    cut_bands(threads == 1 ? 1 : ceil_div(kTasksPerThread * threads, parts * problem_.images));
    for (int level = 0; level < problem_.level_count; ++level) {
      fault_in(runtime, threads, problem_.levels[level].data, bytes(level));
    }
    run_tasks_with<ThreadMemory>(
        runtime, threads, bands_.size() * parts, [&](int64_t task, ThreadMemory& memory) {
          const Channels channels = all.part(task % parts * task_channels, task_channels);
          run_task(bands_[task / parts], channels, memory);
          finish_streaming();
        });
  }

 private:
  static constexpr int64_t kBandBytes = 2 << 20;  // for one block of channels

  struct Band {
    int level;
    int64_t image;
    Span rows;
    int64_t first_roi, end_roi;  // in band_rois_
  };

  struct ThreadMemory {
    typename Spreader<T>::Buffers buffers;
    Scratch<Vec<T>> sums;
    // A thread often takes several tasks of one band, so it keeps the last one's touched pixels.
    const Band* last_band = nullptr;
    TouchedPixels<T> touched;
    Scratch<int> touched_scratch;
  };

  int64_t pixels(int level) const {
    return problem_.images * problem_.levels[level].height * problem_.levels[level].width;
  }

  int64_t bytes(int level) const {
    return pixels(level) * problem_.channels * element_bytes(problem_.levels[level].dtype);
  }

  // Streaming one short piece of each channels-last pixel is slow, so a task then takes several
  // blocks. Pixels that are not whole cache lines of T are not streamed, and would lose by it.
  int blocks_in_task() const {
    constexpr int kWantedPieceBytes = 256;
    constexpr int kMostBlocks = 4;
    const FeatureMap& map = problem_.levels[0];
    const bool streams_pieces = map.channel_stride == 1 && is_streamed(bytes(0)) &&
                                map.dtype == kDType<T> &&
                                problem_.channels * sizeof(T) % kCacheLine == 0;
    if (!kSeveralBlocksRoute.taken_if(streams_pieces)) return 1;
    return minimum(kMostBlocks, kWantedPieceBytes / (kBlockVectors * kVectorBytes));
  }

  // A sparse band is cleared where it lies, and only its touched pixels are transposed into it.
  // That writes those twice, which matters less the fewer lanes hold a channel.
  static bool is_sparse(int64_t touched, int64_t pixels, Channels channels) {
    const double lanes_used = double(channels.count) / (vectors_for<T>(channels.count) * kLanes<T>);
    return kSparseBandRoute.taken_if(pixels - touched >
                                     kSparseUntouchedPerTouched * lanes_used * touched);
  }

  void cut_bands(int64_t least_per_map) {
    const std::vector<RoiGroup>& groups = plan_.order.groups();
    auto group = groups.begin();
    for (int level = 0; level < problem_.level_count; ++level) {
      const FeatureMap& map = problem_.levels[level];
      const int64_t map_bytes = block_bytes<T>(problem_.channels) * map.width * map.height;
      const int64_t count = maximum(least_per_map, ceil_div(map_bytes, kBandBytes));
      const int band_rows = int(ceil_div(map.height, count));
      for (int64_t image = 0; image < problem_.images; ++image) {
        const bool has_rois =
            group != groups.end() && group->level == level && group->image == image;
        const Rois rois = has_rois ? (group++)->rois : Rois{};
        for (int y = 0; y < map.height; y += band_rows) {
          add_band(level, image, {y, minimum(y + band_rows, map.height)}, rois);
        }
      }
    }
  }

  void add_band(int level, int64_t image, Span rows, Rois rois_on_map) {
    const int64_t first = band_rois_.size();
    for (const uint32_t roi : rois_on_map) {
      const Span roi_rows = plan_.order.footprint(roi).rows;
      if (roi_rows.begin >= rows.end) break;
      if (roi_rows.overlaps(rows)) band_rois_.push_back(roi);
    }
    bands_.push_back({level, image, rows, first, int64_t(band_rois_.size())});
  }

  void run_task(const Band& band, Channels channels, ThreadMemory& memory) const {
    const FeatureMap& map = problem_.levels[band.level];
    const Rois rois{band_rois_.data() + band.first_roi, band_rois_.data() + band.end_roi};
    const int64_t band_pixels = int64_t(band.rows.size()) * map.width;
    const Matrix whole = map_matrix(map, band.image, channels, band.rows.begin, 0, band_pixels);
    if (rois.empty()) return fill_zeros(whole);
    if (std::exchange(memory.last_band, &band) != &band) {
      memory.touched.find(plan_, rois, band.rows, map.width, memory.touched_scratch);
    }
    const bool sparse = is_sparse(memory.touched.count, band_pixels, channels);

    // Visits (first pixel, count) for each run of the band's pixels that has sums.
    const auto for_each_run = [&](const auto& visit) {
      if (!sparse) return visit(0, band_pixels);
      for (const auto& [row, columns] : memory.touched.runs) {
        visit(int64_t(row - band.rows.begin) * map.width + columns.begin, columns.size());
      }
    };
    // Visits (block, its sums, its vectors for each pixel).
    Vec<T>* const all_sums = memory.sums.reserve(band_pixels * vectors_for<T>(channels.count));
    const auto for_each_block = [&](const auto& visit) {
      for (int64_t first = 0; first < channels.count; first += kBlockChannels<T>) {
        const Channels block = channels.part(first, kBlockChannels<T>);
        visit(block, all_sums + first / kLanes<T> * band_pixels, vectors_for<T>(block.count));
      }
    };

    for_each_block([&](Channels block, Vec<T>* sums, int vectors) {
      for_each_run([&](int64_t pixel, int64_t count) {
        memset(sums + pixel * vectors, 0, count * vectors * kVectorBytes);
      });
      add_rois(rois, block, {sums, band.rows, map.width}, memory);
    });

    if (sparse) fill_zeros(whole);
    const bool streamed = !sparse && is_streamed(bytes(band.level));
    // Blocks take turns, so that the pieces of a channels-last pixel reach memory together.
    constexpr int64_t kPixelsPerTurn = 8;
    const bool take_turns = channels.count > kBlockChannels<T> && map.channel_stride == 1;
    const int64_t turn = take_turns ? kPixelsPerTurn : band_pixels;
    for_each_run([&](int64_t pixel, int64_t count) {
      for (const int64_t end = pixel + count; pixel < end; pixel += turn) {
        for_each_block([&](Channels block, const Vec<T>* sums, int vectors) {
          Matrix target = map_matrix(map, band.image, block, band.rows.begin, pixel,
                                     minimum(turn, end - pixel));
          target.streamed = streamed;
          store_columns<T>(sums + pixel * vectors, target);
        });
      }
    });
  }

  void add_rois(Rois rois, Channels block, const BandSums<T>& sums, ThreadMemory& memory) const {
    visit_block_vectors<T>(block, [&](auto vectors) {
      for (int64_t i = 0; i < rois.size(); ++i) {
        const uint32_t next = rois[minimum(i + 1, rois.size() - 1)];
        spreader_.template spread<decltype(vectors)::value>(rois[i], next, block, sums,
                                                            memory.buffers);
      }
    });
  }

  const RoiAlignProblem& problem_;
  const TapPlan<T>& plan_;
  const Spreader<T> spreader_;
  std::vector<Band> bands_;
  std::vector<uint32_t> band_rois_;
};

}  // namespace
}  // namespace torchroi
