// RoIAlign's gradient for the features. A block owns a tile of pixels and a warp one row of it;
// roi_gather.cuh says how and why. A thread owns one pixel, and keeps its channels in registers.
//
// Like the forward, this is separable. For eight bin columns at a time, the warp blends the bin
// rows that cover its row of pixels. Each thread then adds the blended columns over its own pixel.
#include "cuda/roi/roi_gather.cuh"

namespace torchroi {
namespace {

template <class T>
class AlignAdder {
  static constexpr int kPacks = kTileChannels<T> / kPack<T>;
  using Sums = Pack<T, kPack<T>>;

  // A window's weights on the tile. Only those that `covering` marks are set.
  struct Weights {
    T rows[Window::kSide][kTileRows<T>];  // [bin row][the tile's row]
    T columns[Window::kSide][kWarp + 1];  // [bin column][the tile's column], padded for the banks
    // Entry i is a ballot of the bin rows that cover the tile's row i, and of the bin columns that
    // cover its column i.
    unsigned covering[kWarp];
    unsigned covering_any;
    WindowView grads;
  };

 public:
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? resident_blocks(3, 2) : 1;
  // The sums leave their registers only at the end, when the rest is no longer needed.
  union Shared {
    struct {
      Weights weights[kTileRows<T>];               // from each warp, for all
      Sums blended[kTileRows<T>][kPacks][kSlots];  // each warp's own
    } adding;
    RowSums<T> sums[kTileRows<T>];
  };

  TORCHROI_DEVICE explicit AlignAdder(Shared&) {}

  static TORCHROI_DEVICE void prepare(const Problem& problem, const GatherTile& tile,
                                      const Window& window, Axis axis, Shared& shared) {
    Weights& weights = shared.adding.weights[warp_index()];
    weights.covering[lane_index()] = 0;
    __syncwarp();
    const Span pixels = Window::lane_has_row() ? tile.rows : tile.columns;
    const int bin = window.lanes_bin();
    const int own = lane_index() % Window::kSide;
    T* own_weights = Window::lane_has_row() ? weights.rows[own] : weights.columns[own];
    bool covers_any = false;
    axis.moving = false;  // It never is going backward; saying so frees registers.
    const auto note_tap = [&](int pixel, T weight) {
      if (!pixels.contains(pixel)) return;
      own_weights[pixel - pixels.begin] = weight;
      covers_any = true;
      atomicOr(&weights.covering[pixel - pixels.begin], 1u << lane_index());
    };
    if (bin < axis.bins) axis.for_each_tap(bin, note_tap, axis.steps_over(bin, pixels));
    const unsigned covering_any = __ballot_sync(kAllLanes, covers_any);
    if (lane_index() == 0) {
      weights.covering_any = covering_any;
      weights.grads = WindowView::of(problem, problem.pooled, tile, window);
    }
  }

  TORCHROI_DEVICE void add(const GatherTile& tile, int preparer, Shared& shared) {
    const Weights& weights = shared.adding.weights[preparer];
    if (Window::rows_in(weights.covering[warp_index()]) == 0) return;
    auto& blended = shared.adding.blended[warp_index()];
#pragma unroll
    for (int first_column = 0; first_column < Window::kSide; first_column += kSlots) {
      const unsigned needed = slots_in(Window::columns_in(weights.covering_any), first_column);
      if (needed == 0) continue;
      if (needed >> lanes_slot() & 1) {
        visit_floats<T>(
            in_global_memory(weights.grads.data), weights.grads.dtype,
            [&](const auto* grads) { blend_rows(tile, weights, first_column, grads, blended); });
      }
      __syncwarp();
      const unsigned own_columns = Window::columns_in(weights.covering[lane_index()]);
      unsigned slots = slots_in(own_columns, first_column);
      for (; slots; slots = without_lowest_bit(slots)) {
        const int slot = lowest_bit(slots);
        const T weight = weights.columns[first_column + slot][lane_index()];
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          add_scaled(sums_[pack], weight, Sums(blended[pack][slot]));
        }
      }
      __syncwarp();
    }
  }

  TORCHROI_DEVICE void finish(Shared& shared) const {
#pragma unroll
    for (int c = 0; c < kTileChannels<T>; ++c) {
      shared.sums[warp_index()][lane_index()][c] = sums_[c / kPack<T>][c % kPack<T>];
    }
  }

 private:
  // For the lane's slot and channels, the weighted sum of the bins that cover the warp's row.
  template <class S>
  static TORCHROI_DEVICE void blend_rows(const GatherTile& tile, const Weights& weights,
                                         int first_column, const S* grads,
                                         Sums (&blended)[kPacks][kSlots]) {
    constexpr int kChannels = kLaneChannels<T>;
    const WindowView view = weights.grads;
    const unsigned slot = lanes_slot();
    const unsigned channel = lanes_first_channel<T>();
    grads += channel * view.channel_stride + (first_column + slot) * view.column_stride;
    Sums sums[kChannels / kPack<T>] = {};
    unsigned rows = Window::rows_in(weights.covering[warp_index()]);
#pragma unroll 1
    for (; rows; rows = without_lowest_bit(rows)) {
      const unsigned row = lowest_bit(rows);
      S values[kChannels];
      load_channels(grads + row * view.row_stride, view.channel_stride,
                    tile.channels - int(channel), values);
      const T weight = weights.rows[row][warp_index()];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        T& sum = sums[c / kPack<T>][c % kPack<T>];
        sum = std::fma(weight, decode<T>(values[c]), sum);
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels / kPack<T>; ++i) blended[channel / kPack<T> + i][slot] = sums[i];
  }

  Sums sums_[kPacks] = {};
};

template <class T>
void roi_align_backward(const RoiAlignProblem& problem, Runtime& runtime) {
  GatherTiles<T, AlignAdder<T>>::run(problem, runtime);
}

TORCHROI_REGISTER_KERNEL(RoiAlignBackwardProblem, roi_align_backward);

}  // namespace
}  // namespace torchroi
