// What the kernels of the IoU family, and of its gradient, are given.
#pragma once

#include "core/kernel.h"

namespace torchroi {

enum class IouKind { Plain, Generalized, Distance, Complete };

struct IouProblem {
  const void* boxes1;  // [batch, rows, 4]
  const void* boxes2;  // [batch, columns, 4]
  int64_t batch, rows, columns;
  IouKind kind;
  double eps;
  void* output;  // [batch, rows, columns]
};

struct IouBackwardProblem {
  IouProblem forward;
  const void* grad;
  int64_t batch_stride, row_stride, column_stride;
  void* grad1;
  void* grad2;
};

}  // namespace torchroi
