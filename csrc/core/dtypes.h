// The storage types behind a DType, for CPU and CUDA kernels alike.
#pragma once

#include "core/kernel.h"
#include "geometry/arithmetic.h"

namespace torchroi {
namespace {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
// Reads as 1 unless it is 0. C++'s bool would not do: it is undefined for bytes such as 0xFF.
enum class Bool : uint8_t {};

template <class S>
constexpr bool kIsHalf = std::is_same_v<S, Float16> || std::is_same_v<S, BFloat16>;

// The built-in type that holds a stored value's bits.
template <class S>
using Bits = std::conditional_t<kIsHalf<S>, uint16_t,
                                std::conditional_t<std::is_same_v<S, Bool>, uint8_t, S>>;

template <class T>
constexpr DType kDType = sizeof(T) == 4 ? DType::Float32 : DType::Float64;

// Calls `visitor` with `data` as a pointer to its storage type, a float no wider than T.
template <class T, class Visitor>
TORCHROI_INLINE void visit_floats(void* data, DType dtype, const Visitor& visitor) {
  if (dtype == kDType<T>) return visitor(static_cast<T*>(data));
  if (dtype == DType::Float16) return visitor(static_cast<Float16*>(data));
  if (dtype == DType::BFloat16) return visitor(static_cast<BFloat16*>(data));
  if constexpr (sizeof(T) == 8) visitor(static_cast<float*>(data));
}

// The same for data that may be a mask, and so also UInt8 or Bool.
template <class T, class Visitor>
TORCHROI_INLINE void visit_storage(void* data, DType dtype, const Visitor& visitor) {
  if (dtype == DType::UInt8) return visitor(static_cast<uint8_t*>(data));
  if (dtype == DType::Bool) return visitor(static_cast<Bool*>(data));
  visit_floats<T>(data, dtype, visitor);
}

TORCHROI_INLINE int64_t element_bytes(DType dtype) {
  if (dtype == DType::Float16 || dtype == DType::BFloat16) return 2;
  if (dtype == DType::UInt8 || dtype == DType::Bool) return 1;
  return dtype == DType::Float64 || dtype == DType::Int64 ? 8 : 4;
}

TORCHROI_INLINE void* advance(void* data, DType dtype, int64_t elements) {
  return static_cast<char*>(data) + elements * element_bytes(dtype);
}

}  // namespace
}  // namespace torchroi
