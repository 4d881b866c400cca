// RoIPool's gradient. A block owns a tile of pixels and a warp one row of it; roi_gather.cuh says
// how and why.
//
// Each channel of a bin sends its gradient to a different pixel, so a thread owns one channel of
// the row, and the sums are in shared memory. The warp stages eight bins that cover its row, and
// each thread then adds its channel of them, in order, to the pixels that their argmax names.
#include "cuda/roi/roi_gather.cuh"

namespace torchroi {
namespace {

template <class T>
class ArgmaxAdder {
  static constexpr int kChannels = kLaneChannels<T>;
  // In place of a column of the tile: the argmax is not in the warp's row.
  static constexpr int kElsewhere = kWarp;

  struct Prepared {
    unsigned bin_rows[kTileRows<T>];  // a bit for each that covers this row of the tile
    unsigned bin_columns;             // a bit for each that covers any of its columns
    WindowView grads, argmax;
    int map_width;
  };
  // One bin's gradient in each channel, and the tile's column that it goes to.
  struct Slot {
    Pack<T, kPack<T>> grads[kTileChannels<T> / kPack<T>];
    Pack<uint8_t, kChannels> columns[kTileChannels<T> / kChannels];
  };

 public:
  using Problem = RoiPoolProblem;
  using Axis = BinnedAxis;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? 4 : 1;
  struct Shared {
    Prepared windows[kTileRows<T>];    // from each warp, for all
    Slot slots[kTileRows<T>][kSlots];  // each warp's own
    RowSums<T> sums[kTileRows<T>];
  };

  TORCHROI_DEVICE explicit ArgmaxAdder(Shared& shared) {
#pragma unroll
    for (int c = 0; c < kTileChannels<T>; ++c) shared.sums[warp_index()][lane_index()][c] = 0;
  }

  static TORCHROI_DEVICE void prepare(const Problem& problem, const GatherTile& tile,
                                      const Window& window, const Axis& axis, Shared& shared) {
    const int bin = window.lanes_bin();
    const Span pixels = bin < axis.bins ? axis.bin(bin) : Span{0, 0};
    Prepared& prepared = shared.windows[warp_index()];
    for (int row = 0; row < kTileRows<T>; ++row) {
      const bool covers_row = Window::lane_has_row() && pixels.contains(tile.rows.begin + row);
      const unsigned bin_rows = __ballot_sync(kAllLanes, covers_row);
      if (lane_index() == 0) prepared.bin_rows[row] = bin_rows;
    }
    const unsigned covering = __ballot_sync(kAllLanes, pixels.overlaps(tile.columns));
    if (lane_index() > 0) return;
    prepared.bin_columns = Window::columns_in(covering);
    const int64_t bins = int64_t(problem.bin_rows) * problem.bin_columns;
    const Pooled argmax{problem.argmax, DType::Int32, problem.channels * bins, bins, 1};
    prepared.grads = WindowView::of(problem, problem.pooled, tile, window);
    prepared.argmax = WindowView::of(problem, argmax, tile, window);
    prepared.map_width = problem.levels[0].width;
  }

  TORCHROI_DEVICE void add(const GatherTile& tile, int preparer, Shared& shared) {
    const Prepared& window = shared.windows[preparer];
    auto& slots = shared.slots[warp_index()];
    for (unsigned rows = window.bin_rows[warp_index()]; rows; rows = without_lowest_bit(rows)) {
#pragma unroll 1
      for (int first_column = 0; first_column < Window::kSide; first_column += kSlots) {
        const unsigned needed = slots_in(window.bin_columns, first_column);
        if (needed == 0) continue;
        const int slot = lanes_slot();
        if (needed >> slot & 1) {
          stage(tile, window, lowest_bit(rows), first_column + slot, slots[slot]);
        }
        __syncwarp();
        if (lane_index() < tile.channels) add_slots(slots, needed, shared.sums[warp_index()]);
        __syncwarp();
      }
    }
  }

  TORCHROI_DEVICE void finish(Shared&) const {}

 private:
  // Fills the lane's channels of `slot` from the window's bin at `row` and `column`.
  static TORCHROI_DEVICE void stage(const GatherTile& tile, const Prepared& window, unsigned row,
                                    unsigned column, Slot& slot) {
    const unsigned channel = lanes_first_channel<T>();
    const auto load = [&](const auto* data, const WindowView& view, auto& values) {
      data += channel * view.channel_stride + row * view.row_stride + column * view.column_stride;
      load_channels(data, view.channel_stride, tile.channels - int(channel), values);
    };
    int32_t pixels[kChannels];
    load(static_cast<const int32_t*>(in_global_memory(window.argmax.data)), window.argmax, pixels);
    visit_floats<T>(in_global_memory(window.grads.data), window.grads.dtype, [&](auto* data) {
      std::decay_t<decltype(*data)> grads[kChannels];
      load(data, window.grads, grads);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        slot.grads[channel / kPack<T> + c / kPack<T>][c % kPack<T>] = decode<T>(grads[c]);
      }
    });
    // A pixel before the row wraps round to a large number, and so is elsewhere too. One on a later
    // row can only land past the map's right edge, in a column that is never written out.
    const unsigned row_start =
        (tile.rows.begin + warp_index()) * window.map_width + tile.columns.begin;
    Pack<uint8_t, kChannels> columns;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      columns[c] = uint8_t(minimum(unsigned(pixels[c]) - row_start, unsigned(kElsewhere)));
    }
    slot.columns[channel / kChannels] = columns;
  }

  // Everything is loaded before anything is added, so that the loads overlap.
  static TORCHROI_DEVICE void add_slots(const Slot (&slots)[kSlots], unsigned needed,
                                        RowSums<T>& sums) {
    const int c = lane_index();
    int columns[kSlots];
    T grads[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      columns[i] = needed >> i & 1 ? slots[i].columns[c / kChannels][c % kChannels] : kElsewhere;
      grads[i] = slots[i].grads[c / kPack<T>][c % kPack<T>];
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (columns[i] < kElsewhere) sums[columns[i]][c] += grads[i];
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
