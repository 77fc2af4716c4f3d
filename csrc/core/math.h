// The functions that formulas shared by host and device are written in. V is a float, a double, or a vector of either.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace ssd {

// ln(1 + x) for floats from 0 to 1: a minimax fit with a relative error of 2e-7.
template <class M, class V>
SSD_SHARED V log1p_polynomial(V x) {
  constexpr double kTerms[] = {0.044986531, -0.109022767, 0.178471991, -0.245368633, 0.332840634, -0.499981803, 1};
  V series = M::constant(-0.00877892186);
  for (const double term : kTerms) series = M::multiply_add(series, x, M::constant(term));
  return series * x;
}

// What the formulas need beyond operators. cpu/simd_math.h specialises it for vectors.
template <class V>
struct Math {
  // Both return b if either is NaN.
  static SSD_SHARED V min(V a, V b) { return a < b ? a : b; }
  static SSD_SHARED V max(V a, V b) { return a > b ? a : b; }
  // These three are not for NaN, which makes each one instruction on a GPU.
#ifdef __CUDA_ARCH__
  static SSD_SHARED V lower(V a, V b) { return std::fmin(a, b); }
  static SSD_SHARED V upper(V a, V b) { return std::fmax(a, b); }
#else
  static SSD_SHARED V lower(V a, V b) { return min(a, b); }
  static SSD_SHARED V upper(V a, V b) { return max(a, b); }
#endif
  static SSD_SHARED V positive_part(V x) { return upper(x, 0); }
  static SSD_SHARED V exp(V x) { return std::exp(x); }
  static SSD_SHARED V log(V x) { return std::log(x); }
  static SSD_SHARED V constant(double x) { return static_cast<V>(x); }
  static SSD_SHARED V abs(V x) { return std::fabs(x); }
  static SSD_SHARED V sqrt(V x) { return std::sqrt(x); }
  static SSD_SHARED V pow(V x, V exponent) { return exp(exponent * log(x)); }  // for an exponent above 0
  static SSD_SHARED V atan2(V y, V x) { return std::atan2(y, x); }             // for x and y above 0

  // These trade the last bits for speed.
  static SSD_SHARED V multiply_add(V a, V b, V c) { return std::fma(a, b, c); }
  static SSD_SHARED V quick_exp(V x) {  // for x <= 0
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(V) == 4) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
      return x;
    }
#endif
    return exp(x);
  }
  static SSD_SHARED V quick_inverse(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(V) == 4) {
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
      return x;
    }
#endif
    return 1 / x;
  }
  static SSD_SHARED V quick_log1p(V x) {  // for x from 0 to 1
    if constexpr (sizeof(V) == 4) return log1p_polynomial<Math>(x);
    return std::log1p(x);
  }
};

}  // namespace ssd
