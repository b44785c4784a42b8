// Exports a kernel through tvm-ffi's C ABI. Its C++ headers would add seconds to every file, for every
// instruction set, and a link dependency that complicates cross-compiling.
#pragma once

#include <tvm/ffi/c_api.h>

#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "tensor.h"

namespace kernproof::ffi {

inline DType to_dtype(DLDataType type) {
  switch (type.code) {
    case kDLBool: return DType::kBool;
    case kDLInt:
      return type.bits == 8    ? DType::kInt8
             : type.bits == 32 ? DType::kInt32
             : type.bits == 64 ? DType::kInt64
                               : DType::kOther;
    case kDLUInt: return type.bits == 8 ? DType::kUInt8 : DType::kOther;
    case kDLFloat: return type.bits == 32 ? DType::kFloat32 : type.bits == 16 ? DType::kHalf : DType::kOther;
    case kDLBfloat: return DType::kBFloat16;
    case kDLFloat8_e4m3fn: return DType::kE4M3;
    case kDLFloat8_e4m3fnuz: return DType::kE4M3Fnuz;
    case kDLFloat8_e5m2: return DType::kE5M2;
    case kDLFloat8_e8m0fnu: return DType::kE8M0;
    default: return DType::kOther;
  }
}

inline void expect(bool condition) {
  if (!condition) throw std::invalid_argument("the kernel's parameters do not match the op's schema");
}

// The C struct that follows an object's header.
template <class Cell>
const Cell& cell_of(const TVMFFIAny& any) {
  return *reinterpret_cast<const Cell*>(any.v_obj + 1);
}

template <class T>
T unpack(const TVMFFIAny& any) {
  const int32_t kind = any.type_index;
  if constexpr (std::is_same_v<T, Tensor>) {
    expect(kind == kTVMFFITensor || kind == kTVMFFIDLTensorPtr);
    const DLTensor& t = kind == kTVMFFITensor ? cell_of<DLTensor>(any) : *static_cast<const DLTensor*>(any.v_ptr);
    alignas(64) static char empty;  // An empty tensor's address is null, which even a memcpy of no bytes forbids.
    char* bytes = t.data ? static_cast<char*>(t.data) + t.byte_offset : &empty;
    return {bytes, to_dtype(t.dtype), t.dtype.bits / 8, t.ndim, t.shape, t.strides};
  } else if constexpr (std::is_same_v<T, DType>) {
    expect(kind == kTVMFFIDataType);
    return to_dtype(any.v_dtype);
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    if (kind == kTVMFFIRawStr) return any.v_c_str;
    if (kind == kTVMFFISmallStr) return {any.v_bytes, any.small_str_len};
    expect(kind == kTVMFFIStr);
    return {cell_of<TVMFFIByteArray>(any).data, cell_of<TVMFFIByteArray>(any).size};
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (std::is_floating_point_v<T> && kind == kTVMFFIFloat) return T(any.v_float64);
    expect(kind == kTVMFFIInt || kind == kTVMFFIBool);
    return T(any.v_int64);
  } else {
    return kind == kTVMFFINone ? T() : T(unpack<typename T::value_type>(any));
  }
}

template <class Returned, class... Parameters>
int call(Returned (*kernel)(Parameters...), const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  try {
    expect(count == sizeof...(Parameters));
    auto invoke = [&]<size_t... I>(std::index_sequence<I...>) {
      return kernel(unpack<std::decay_t<Parameters>>(arguments[I])...);
    };
    if constexpr (std::is_void_v<Returned>) {
      invoke(std::index_sequence_for<Parameters...>());
    } else {
      result->v_int64 = invoke(std::index_sequence_for<Parameters...>());
      result->type_index = kTVMFFIInt;
    }
    return 0;
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "a kernel could not allocate its scratch memory");
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace kernproof::ffi

// A function named after an op is its kernel. It takes the op's arguments in order, then one Tensor per result:
// Tensor, int64_t, float, bool, DType, std::string_view, or std::optional of one where the default is None.
#define KERNPROOF_EXPORT(name)                                                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) { \
    return ::kernproof::ffi::call(name, args, count, result);                                                          \
  }
