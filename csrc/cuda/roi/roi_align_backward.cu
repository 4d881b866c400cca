// RoIAlign's gradient for the features. A warp blends the bin rows over its row of pixels, and then
// each thread adds the bins over its pixel to sums that it keeps in registers.
#include "cuda/roi/roi_gather.cuh"

namespace torchroi {
namespace {

template <class T>
class AlignAdder {
  static constexpr int kSide = BinWindow::kSide, kPacks = kSlab<T> / kPack<T>;
  using Sums = Pack<T, kPack<T>>;

  // A window's weights on the tile. Only those marked in `bins` are set.
  struct Weights {
    T rows[kSide][kGatherRows<T>], columns[kSide][kWarp + 1];
    unsigned bins[kWarp];  // the low half for the tile's row i, the high half for its column i
    unsigned used;         // the same for all of them
    WindowSlab grads;
  };

 public:
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? resident_blocks(3, 2) : 1;
  union Shared {
    struct {
      Weights weights[kGatherRows<T>];
      Sums blended[kGatherRows<T>][kPacks][kStagedBins];
    } adding;
    RowSums<T> sums[kGatherRows<T>];
  };

  TORCHROI_DEVICE explicit AlignAdder(Shared&) {}

  static TORCHROI_DEVICE void weigh(const Problem& problem, const GatherTile& tile,
                                    const BinWindow& window, Axis axis, Shared& shared) {
    Weights& weights = shared.adding.weights[warp_index()];
    weights.bins[lane_index()] = 0;
    __syncwarp();
    const bool is_row = lane_index() < kSide;
    const Span pixels = is_row ? tile.rows : tile.columns;
    const int slot = lane_index() % kSide;
    const int bin = (is_row ? window.first_row : window.first_column) + slot;
    T* target = is_row ? weights.rows[slot] : weights.columns[slot];
    bool used = false;
    axis.moving = false;  // It never is going backward; saying so frees registers.
    const auto mark = [&](int pixel, T weight) {
      if (!pixels.contains(pixel)) return;
      target[pixel - pixels.begin] = weight, used = true;
      atomicOr(&weights.bins[pixel - pixels.begin], 1u << lane_index());
    };
    if (bin < axis.bins) axis.for_each_tap(bin, mark, axis.steps_over(bin, pixels));
    const unsigned all_used = __ballot_sync(kAllLanes, used);
    if (lane_index() == 0)
      weights.used = all_used,
      weights.grads = WindowSlab::of(problem, problem.pooled, tile, window);
  }

  TORCHROI_DEVICE void add(const GatherTile& tile, int warp, Shared& shared) {
    const Weights& weights = shared.adding.weights[warp];
    if ((weights.bins[warp_index()] & 0xffff) == 0) return;
    auto& blended = shared.adding.blended[warp_index()];
#pragma unroll
    for (int first = 0; first < kSide; first += kStagedBins) {
      const unsigned used = (weights.used >> (kSide + first)) % (1u << kStagedBins);
      if (used == 0) continue;
      if (used >> lane_index() % kStagedBins & 1) {
        visit_storage<T>(
            in_global_memory(weights.grads.data), weights.grads.dtype,
            [&](const auto* grads) { blend_rows(tile, weights, first, grads, blended); });
      }
      __syncwarp();
      unsigned slots = (weights.bins[lane_index()] >> (kSide + first)) % (1u << kStagedBins);
      for (; slots; slots &= slots - 1) {
        const int slot = __ffs(slots) - 1;
        const T weight = weights.columns[first + slot][lane_index()];
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack)
          add_scaled(sums_[pack], weight, Sums(blended[pack][slot]));
      }
      __syncwarp();
    }
  }

  TORCHROI_DEVICE void finish(Shared& shared) const {
#pragma unroll
    for (int c = 0; c < kSlab<T>; ++c)
      shared.sums[warp_index()][lane_index()][c] = sums_[c / kPack<T>][c % kPack<T>];
  }

 private:
  template <class S>
  static TORCHROI_DEVICE void blend_rows(const GatherTile& tile, const Weights& weights,
                                         int first_column, const S* grads,
                                         Sums (&blended)[kPacks][kStagedBins]) {
    constexpr int kChannels = kStagedChannels<T>;
    const WindowSlab layout = weights.grads;
    const unsigned slot = lane_index() % kStagedBins,
                   channel = lane_index() / kStagedBins * kChannels;
    grads += channel * layout.channel_stride + (first_column + slot) * layout.column_stride;
    Sums sums[kChannels / kPack<T>] = {};
#pragma unroll 1
    for (unsigned rows = weights.bins[warp_index()] & 0xffff; rows; rows &= rows - 1) {
      const unsigned row = __ffs(rows) - 1;
      S values[kChannels];
      load_channels(grads + row * layout.row_stride, layout.channel_stride,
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
