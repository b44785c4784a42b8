// Activations, several vectors at a time. Each is g / (1 + 2^t(g)), and that share of g is within 2^-21.
#pragma once

#include <string_view>

#include "vec/vec.h"

namespace kernproof {

// t is g times a polynomial in g^2, with these coefficients from the highest.
template <auto& kCoefficients>
struct Logistic {
  // Each step is taken for all vectors before the next: one vector alone would wait on its own chain of operations.
  template <int N>
  static KERNPROOF_INLINE void apply(F32 (&g)[N]) {
    auto each = [](auto step) KERNPROOF_INLINE_LAMBDA { unrolled<N>(step); };
    F32 t[N], shifted[N], lowest = splat(-100.0f), highest = splat(128.0f);  // 2^128 is inf, and the share 0
    keep_in_register(lowest), keep_in_register(highest);
    each([&](int i) KERNPROOF_INLINE_LAMBDA { t[i] = splat(kCoefficients[0]); });
    unrolled<std::size(kCoefficients) - 1>([&](int k) KERNPROOF_INLINE_LAMBDA {
      each([&](int i) KERNPROOF_INLINE_LAMBDA { t[i] = multiply_add(t[i], g[i] * g[i], splat(kCoefficients[k + 1])); });
    });
    each([&](int i) KERNPROOF_INLINE_LAMBDA { t[i] = min(highest, max(lowest, t[i] * g[i])); });
    // t = n + r. Adding the shift rounds n to a whole number, and leaves the exponent field of 2^n in the low bits.
    const F32 shift = splat(0x1.8p23f + 127);
    each([&](int i) KERNPROOF_INLINE_LAMBDA { shifted[i] = t[i] + shift, t[i] -= shifted[i] - shift; });
    // 2^r is above / below within 4.3e-7, and there is a division anyway.
    each([&](int i) KERNPROOF_INLINE_LAMBDA {
      const F32 even = multiply_add(t[i], t[i], splat(25.0389247f)), odd = t[i] * 8.67777623f;
      const F32 above = even + odd, below = even - odd;
      g[i] *= below / multiply_add(above, F32(U32(shifted[i]) << 23), below);
    });
  }
};

constexpr float kSilu[] = {-1.44269504f}, kSwigluOai[] = {-1.702 * 1.44269504089};
constexpr float kGeluTanh[] = {-0.10294324f, -2.3022082f};
// A fit to the normal distribution, within 3e-8.
constexpr float kGelu[] = {-5.06723727e-9f, 3.81631316e-7f, -1.14398341e-5f, 1.59579942e-4f,
                           9.40492204e-5f,  -0.104835122f,  -2.3022093f};

using Silu = Logistic<kSilu>;
using SwigluOai = Logistic<kSwigluOai>;
using GeluTanh = Logistic<kGeluTanh>;
using Gelu = Logistic<kGelu>;

// Calls body.operator()<Activation>().
template <class Body>
void with_activation(std::string_view name, Body&& body) {
  if (name == "silu") return body.template operator()<Silu>();
  if (name == "gelu") return body.template operator()<Gelu>();
  if (name == "gelu_tanh") return body.template operator()<GeluTanh>();
  body.template operator()<SwigluOai>();
}

}  // namespace kernproof
