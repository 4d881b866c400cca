// RoIPool's gradient. A warp reads the bin rows over its row of pixels, and then each thread takes
// a channel and scatters its gradients, in order, to sums in shared memory.
#include "cuda/roi/roi_gather.cuh"

namespace torchroi {
namespace {

template <class T>
class ArgmaxAdder {
  static constexpr int kSide = BinWindow::kSide, kChannels = kStagedChannels<T>;

  struct Window {
    unsigned bin_rows[kGatherRows<T>];  // those over each row of the tile
    unsigned bin_columns;               // those over any of its columns
    WindowSlab grads, argmax;
    int map_width;
  };
  // A bin's gradients, and the tile's column that each goes to; kWarp for none.
  struct Staged {
    Pack<T, kPack<T>> grads[kSlab<T> / kPack<T>];
    Pack<uint8_t, kChannels> columns[kSlab<T> / kChannels];
  };

 public:
  using Problem = RoiPoolProblem;
  using Axis = BinnedAxis;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? 4 : 1;
  struct Shared {
    Window windows[kGatherRows<T>];
    Staged staged[kGatherRows<T>][kStagedBins];
    RowSums<T> sums[kGatherRows<T>];
  };

  TORCHROI_DEVICE explicit ArgmaxAdder(Shared& shared) {
#pragma unroll
    for (int c = 0; c < kSlab<T>; ++c) shared.sums[warp_index()][lane_index()][c] = 0;
  }

  static TORCHROI_DEVICE void weigh(const Problem& problem, const GatherTile& tile,
                                    const BinWindow& window, const Axis& axis, Shared& shared) {
    const bool is_row = lane_index() < kSide;
    const int bin = (is_row ? window.first_row : window.first_column) + lane_index() % kSide;
    const Span pixels = bin < axis.bins ? axis.bin(bin) : Span{0, 0};
    Window& prepared = shared.windows[warp_index()];
    for (int row = 0; row < kGatherRows<T>; ++row) {
      const unsigned over =
          __ballot_sync(kAllLanes, is_row && pixels.contains(tile.rows.begin + row));
      if (lane_index() == 0) prepared.bin_rows[row] = over;
    }
    const unsigned over = __ballot_sync(kAllLanes, pixels.overlaps(tile.columns));
    if (lane_index() > 0) return;
    prepared.bin_columns = over >> kSide;
    const int64_t bins = int64_t(problem.bin_rows) * problem.bin_columns;
    const Pooled argmax{problem.argmax, DType::Int32, problem.channels * bins, bins, 1};
    prepared.grads = WindowSlab::of(problem, problem.pooled, tile, window);
    prepared.argmax = WindowSlab::of(problem, argmax, tile, window);
    prepared.map_width = problem.levels[0].width;
  }

  TORCHROI_DEVICE void add(const GatherTile& tile, int warp, Shared& shared) {
    const Window& window = shared.windows[warp];
    auto& staged = shared.staged[warp_index()];
    for (unsigned rows = window.bin_rows[warp_index()]; rows; rows &= rows - 1) {
#pragma unroll 1
      for (int first = 0; first < kSide; first += kStagedBins) {
        const unsigned used = (window.bin_columns >> first) % (1u << kStagedBins);
        if (used == 0) continue;
        const int slot = lane_index() % kStagedBins;
        if (used >> slot & 1) stage(tile, window, __ffs(rows) - 1, first + slot, staged[slot]);
        __syncwarp();
        if (lane_index() < tile.channels) scatter(staged, used, shared.sums[warp_index()]);
        __syncwarp();
      }
    }
  }

  TORCHROI_DEVICE void finish(Shared&) const {}

 private:
  static TORCHROI_DEVICE void stage(const GatherTile& tile, const Window& window, unsigned row,
                                    unsigned column, Staged& staged) {
    const unsigned channel = lane_index() / kStagedBins * kChannels;
    const auto load = [&](const auto* data, const WindowSlab& layout, auto& values) {
      data +=
          channel * layout.channel_stride + row * layout.row_stride + column * layout.column_stride;
      load_channels(data, layout.channel_stride, tile.channels - int(channel), values);
    };
    int32_t pixels[kChannels];
    load(static_cast<const int32_t*>(in_global_memory(window.argmax.data)), window.argmax, pixels);
    visit_storage<T>(in_global_memory(window.grads.data), window.grads.dtype, [&](auto* data) {
      std::decay_t<decltype(*data)> grads[kChannels];
      load(data, window.grads, grads);
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        staged.grads[channel / kPack<T> + c / kPack<T>][c % kPack<T>] = decode<T>(grads[c]);
    });
    const unsigned first = (tile.rows.begin + warp_index()) * window.map_width + tile.columns.begin;
    Pack<uint8_t, kChannels> columns;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      columns[c] = uint8_t(minimum(unsigned(pixels[c]) - first, unsigned(kWarp)));
    staged.columns[channel / kChannels] = columns;
  }

  static TORCHROI_DEVICE void scatter(const Staged (&staged)[kStagedBins], unsigned used,
                                      RowSums<T>& sums) {
    const int c = lane_index();
    int columns[kStagedBins];
    T grads[kStagedBins];
#pragma unroll
    for (int slot = 0; slot < kStagedBins; ++slot) {
      columns[slot] = used >> slot & 1 ? staged[slot].columns[c / kChannels][c % kChannels] : kWarp;
      grads[slot] = staged[slot].grads[c / kPack<T>][c % kPack<T>];
    }
#pragma unroll
    for (int slot = 0; slot < kStagedBins; ++slot) {
      if (columns[slot] < kWarp) sums[columns[slot]][c] += grads[slot];
    }
  }
};

template <class T>
void roi_pool_backward(const RoiPoolProblem& problem, Runtime& runtime) {
  GatherTiles<T, ArgmaxAdder<T>>::run(problem, runtime);
}

TORCHROI_REGISTER_KERNEL(RoiPoolBackwardProblem, roi_pool_backward);

}  // namespace
}  // namespace torchroi
