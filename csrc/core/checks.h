// Argument checks. They also run on fake tensors, so they compare symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

namespace torchroi {

using at::Tensor;

constexpr int64_t kMaxBoxes = int64_t(1) << 30;
// float32 holds every whole number up to here.
constexpr int64_t kMaxSide = int64_t(1) << 24;

// Thresholds are Scalars, so that compiled code can read them from a tensor. While it is being
// traced their values are unknown, as are those of symbolic sizes; the real call checks them.
inline std::optional<double> known(const at::Scalar& number) {
  return number.isSymbolic() ? std::nullopt : std::optional(number.toDouble());
}
inline std::optional<double> known(const std::optional<at::Scalar>& number) {
  return number ? known(*number) : std::nullopt;
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return lower;
}

// Checks the arguments of one op, and names it in every message.
class Checker {
 public:
  // Tensors must share `first`'s device.
  Checker(std::string_view op, const char* first_name, const Tensor& first)
      : op_(op), first_name_(first_name), first_(first) {
    real(first_name, first);
  }

  template <class Value>
  void require(bool holds, const char* name, const char* expected, const Value& value) const {
    TORCH_CHECK(holds, op_, ": ", name, " must be ", expected, ", got ", value);
  }

  void require_shape(const c10::SymBool& holds, const char* name, const char* expected,
                     const Tensor& tensor) const {
    TORCH_SYM_CHECK(holds, op_, ": ", name, " must have shape ", expected, ", got ",
                    tensor.sym_sizes());
  }

  void real(const char* name, const Tensor& tensor) const {
    require(tensor.defined(), name, "a tensor", "None");
    require(!tensor.is_quantized(), name, "a plain tensor, not a quantized one",
            tensor.scalar_type());
    require(!tensor.is_nested(), name, "a plain tensor", "a nested one");
    require(tensor.layout() == at::kStrided, name, "a dense tensor", tensor.layout());
    require(!tensor.is_complex(), name, "real", tensor.scalar_type());
    TORCH_CHECK(tensor.device() == first_.device(), op_, ": ", name,
                " must be on the same device as ", first_name_, " (", first_.device(), "), got ",
                tensor.device());
  }

  void floating(const char* name, at::ScalarType dtype) const {
    require(
        dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16,
        name, "float16, bfloat16, float32 or float64", dtype);
  }

  // A tensor of `min_rank` to `max_rank` dimensions, the last of them of size `width`.
  void rows(const char* name, const Tensor& tensor, const char* shape, int64_t width,
            int64_t min_rank, int64_t max_rank) const {
    real(name, tensor);
    require_shape(tensor.dim() >= min_rank && tensor.dim() <= max_rank, name, shape, tensor);
    TORCH_SYM_CHECK(tensor.sym_size(-1).sym_eq(width), op_, ": ", name, " must have shape ", shape,
                    ", got ", tensor.sym_sizes(),
                    tensor.sym_size(-1) == width + 1 ? "; rotated boxes are not supported" : "");
  }

  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const {
    real(name, tensor);
    c10::SymBool same = tensor.dim() == int64_t(expected.size());
    for (int64_t i = 0; tensor.dim() == int64_t(expected.size()) && i < tensor.dim(); ++i) {
      same = same.sym_and(tensor.sym_size(i).sym_eq(expected[i]));
    }
    TORCH_SYM_CHECK(same, op_, ": ", name, " must have shape ", expected, ", got ",
                    tensor.sym_sizes());
  }

  // One value for each of `boxes`.
  void per_box(const char* name, const Tensor& tensor, const Tensor& boxes) const {
    shape(name, tensor, boxes.sym_sizes().slice(0, boxes.dim() - 1));
  }

  void box_count(const char* name, int64_t count) const {
    require(count <= kMaxBoxes, name, "at most 2^30 boxes", count);
  }

  void sides(const char* name, at::IntArrayRef sides, int64_t least) const {
    require(std::min(sides[0], sides[1]) >= least && std::max(sides[0], sides[1]) <= kMaxSide, name,
            least ? "1 to 2^24 in height and width" : "0 to 2^24 in height and width", sides);
  }

  void number(const char* name, std::optional<double> value) const {
    require(!std::isnan(value.value_or(0)), name, "a number", "NaN");
  }

  // `indices` holds numbers from 0 to `count` - 1, so its dtype must have each of them.
  void can_index(const char* name, const Tensor& indices, int64_t count, const char* what) const {
    // A count past kMaxSide is refused where it is, with a message of its own.
    TORCH_CHECK(std::min(count, kMaxSide) <= most_indexed(indices.scalar_type()), op_, ": ", name,
                " must have a dtype that holds the index of each of the ", count, " ", what,
                " exactly, such as float32, got ", indices.scalar_type());
  }

 private:
  static int64_t most_indexed(at::ScalarType dtype) {
    if (dtype == at::kBool) return 2;
    if (dtype == at::kHalf) return 2048;
    if (dtype == at::kBFloat16) return 256;
    if (c10::isFloat8Type(dtype))
      return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e4m3fnuz ? 16 : 8;
    const size_t bytes = c10::elementSize(dtype);
    return bytes > 2 ? kMaxSide : int64_t(1) << (8 * bytes - c10::isSignedType(dtype));
  }

  std::string_view op_;
  const char* first_name_;
  const Tensor& first_;
};

constexpr int64_t kAnyRank = 64;

}  // namespace torchroi
