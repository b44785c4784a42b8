// A view of a tensor that the schema has already validated.
#pragma once

#include <memory>
#include <stdexcept>

#include "types.h"

namespace kernproof {

struct Tensor {
  char* bytes = nullptr;
  DType dtype = DType::kOther;
  int itemsize = 0;
  int rank = 0;
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;

  int64_t size(int axis) const { return sizes[axis]; }
  int64_t stride(int axis) const { return strides[axis]; }

  double nbytes() const {  // strides of 0 allow more than an integer holds
    double count = itemsize;
    for (int axis = 0; axis < rank; ++axis) count *= double(sizes[axis]);
    return count;
  }

  // The address of an element; axes left out are at 0.
  template <class T, class... Index>
  T* at(Index... index) const {
    int axis = 0;
    int64_t offset = 0;
    ((offset += int64_t(index) * strides[axis++]), ...);
    return reinterpret_cast<T*>(bytes) + offset;
  }

  // An element of a scalar, vector or matrix that is broadcast to a matrix.
  template <class T>
  T broadcast(int64_t row, int64_t column) const {
    int64_t offset = rank >= 1 && sizes[rank - 1] > 1 ? column * strides[rank - 1] : 0;
    if (rank == 2 && sizes[0] > 1) offset += row * strides[0];
    return reinterpret_cast<const T*>(bytes)[offset];
  }

  // An element of an int32 or int64 tensor.
  template <class... Index>
  int64_t index(Index... place) const {
    return dtype == DType::kInt32 ? *at<int32_t>(place...) : *at<int64_t>(place...);
  }
};

// Calls body.operator()<T>() with the element type of a float32, float16 or bfloat16 tensor.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32: return body.template operator()<float>();
    case DType::kHalf: return body.template operator()<Half>();
    case DType::kBFloat16: return body.template operator()<BFloat16>();
    default: throw std::invalid_argument("not a float32, float16 or bfloat16 tensor");
  }
}

// Lets a kernel treat runs of up to `length` elements with any stride as contiguous. Stride 1 costs no copy.
template <class T>
class Staging {
 public:
  Staging(int64_t length, int64_t stride) : stride_(stride) {
    if (stride != 1 && length > 1) copy_ = std::make_unique_for_overwrite<T[]>(length);
  }

  const T* read(const T* run, int64_t count) {
    if (!copy_) return run;
    for (int64_t i = 0; i < count; ++i) copy_[i] = run[i * stride_];
    return copy_.get();
  }

  // Where to write `run`. Call `commit` when it is complete.
  T* writable(T* run) { return copy_ ? copy_.get() : run; }

  void commit(T* run, int64_t count) {
    if (!copy_) return;
    for (int64_t i = 0; i < count; ++i) run[i * stride_] = copy_[i];
  }

 private:
  int64_t stride_;
  std::unique_ptr<T[]> copy_;
};

}  // namespace kernproof
