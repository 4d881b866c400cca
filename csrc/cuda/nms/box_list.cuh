// Boxes in shared memory, for every thread to test its own box against.
#pragma once

#include "cuda/support/launch.cuh"
#include "geometry/iou.h"

namespace torchroi {
namespace {

template <class T, int Count>
class BoxList {
 public:
  TORCHROI_DEVICE void set(int index, const Box<T>& box) {
    corners_[index] = {box.x1, box.y1, box.x2, box.y2};
  }

  TORCHROI_DEVICE Box<T> operator[](int index) const {
    const Corners corners = corners_[index];
    return make_box(corners.x1, corners.y1, corners.x2, corners.y2);
  }

  // Marks those of the 32 from `first` on, and before `end`, that may have an IoU above 0 with
  // `box`. Few do, but nearly every one does for some lane, so a test and an IoU in one loop would
  // cost each lane 32 IoUs.
  TORCHROI_DEVICE unsigned meeting(const Box<T>& box, int first, int end) const {
    static_assert(Count % kWarp == 0);
    unsigned marks = 0;
#pragma unroll(sizeof(T) == 4 ? kWarp : 4)
    for (int i = 0; i < kWarp; ++i) {
      const Corners other = corners_[first + i];
      if ((other.x1 < box.x2) & (box.x1 < other.x2) & (other.y1 < box.y2) & (box.y1 < other.y2)) {
        marks |= 1u << i;
      }
    }
    return end - first >= kWarp ? marks : marks & ((1u << maximum(end - first, 0)) - 1);
  }

 private:
  struct alignas(16) Corners {
    T x1, y1, x2, y2;
  };
  Corners corners_[Count];
};

}  // namespace
}  // namespace torchroi
