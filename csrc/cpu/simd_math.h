// exp, log and the like for vectors, good to about 2 ulp, and the box formulas on vectors of boxes.
#pragma once

#include <cmath>

#include "core/box.h"
#include "cpu/simd.h"

namespace ssd::SSD_ISA {

#if defined(SSD_X86) && defined(__FMA__)
constexpr bool kHasFma = true;
SSD_SHARED Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return SSD_X86(fmadd_ps)(a, b, c); }
#else
constexpr bool kHasFma = false;
SSD_SHARED Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return a * b + c; }
#endif

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// e^x = 2^n 2^r, with |r| <= 1/2 and a minimax polynomial for 2^r. For x <= 89, or NaN.
// Without kFarRange, x log2(e) takes one step, which adds an ulp of error for every 6 of |x|.
template <bool kFarRange>
SSD_SHARED Vec<float> bounded_exp(Vec<float> x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 12582912.f;  // adding 1.5 x 2^23 leaves the nearest integer in the low bits
  x = max(splat(-104.f), x);
  const Vec<float> shifted = multiply_add(x, splat(kLog2E), splat(kRounder)), minus_n = kRounder - shifted;
  const Vec<float> r = kHasFma && !kFarRange
                           ? multiply_add(x, splat(kLog2E), minus_n)
                           : multiply_add(minus_n, splat(kLn2Low), multiply_add(minus_n, splat(kLn2High), x)) * kLog2E;
  Vec<float> power = splat(0.000153533207f);
  for (const float term : {0.00133989264f, 0.00961843786f, 0.0555033235f, 0.240226479f, 0.693147203f, 1.f}) {
    power = multiply_add(power, r, splat(term));
  }
#ifdef __AVX512F__
  return _mm512_scalef_ps(power, shifted - kRounder);
#else
  // In two factors, because 2^n alone may be out of range. The rounder's bits are shifted out.
  const auto exponent = (Vec<uint32_t>)shifted, half = exponent >> 1;
  return power * (Vec<float>)((half + 127) << 23) * (Vec<float>)((exponent - half + 127) << 23);
#endif
}

SSD_SHARED Vec<float> exp(Vec<float> x) { return bounded_exp<true>(min(splat(89.f), x)); }

// For softmax's terms: x <= 0, and those far below 0 hardly count.
SSD_SHARED Vec<float> softmax_exp(Vec<float> x) { return bounded_exp<false>(x); }

// ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is within a factor sqrt(2) of 1.
SSD_SHARED Vec<float> log(Vec<float> x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const auto subnormal = x < std::numeric_limits<float>::min();
  const auto bits = (Vec<uint32_t>)(subnormal ? x * 0x1p23f : x) - kSqrtHalf;
  const auto n = __builtin_convertvector(((Vec<int32_t>)bits >> 23) - (subnormal & 23), Vec<float>);
  const auto m = (Vec<float>)((bits & 0x7fffff) + kSqrtHalf);
  const Vec<float> s = (m - 1) / (m + 1), square = s * s;
  Vec<float> series = splat(2.f / 9);
  for (const float term : {2.f / 7, 2.f / 5, 2.f / 3}) series = multiply_add(series, square, splat(term));
  const Vec<float> fraction = multiply_add(s * square, series, multiply_add(n, splat(kLn2Low), s + s));
  const Vec<float> positive = x < kInfinity<float> ? multiply_add(n, splat(kLn2High), fraction) : x;
  return x > 0 ? positive : x == 0 ? splat(-kInfinity<float>) : splat(std::numeric_limits<float>::quiet_NaN());
}

template <auto kFunction, class V, class... Others>
SSD_SHARED V lane_by_lane(V x, Others... others) {
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) x[lane] = kFunction(x[lane], others[lane]...);
  return x;
}

// For x and y above 0: a minimax polynomial in the lesser over the greater.
SSD_SHARED Vec<float> atan2(Vec<float> y, Vec<float> x) {
  const Vec<float> ratio = min(x, y) / max(x, y), square = ratio * ratio;
  Vec<float> series = splat(-0.00482251473f);
  for (const float term :
       {0.0247339989f, -0.060203047f, 0.0996846782f, -0.140413261f, 0.199742138f, -0.333323916f, 1.f}) {
    series = multiply_add(series, square, splat(term));
  }
  return y > x ? 1.57079633f - series * ratio : series * ratio;
}

SSD_SHARED Vec<float> sqrt(Vec<float> x) {
#ifdef SSD_X86
  return SSD_X86(sqrt_ps)(x);
#else
  return lane_by_lane<Math<float>::sqrt>(x);
#endif
}

inline Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) { return a * b + c; }
inline Vec<double> exp(Vec<double> x) { return lane_by_lane<Math<double>::exp>(x); }
inline Vec<double> softmax_exp(Vec<double> x) { return exp(x); }
inline Vec<double> log(Vec<double> x) { return lane_by_lane<Math<double>::log>(x); }
inline Vec<double> sqrt(Vec<double> x) { return lane_by_lane<Math<double>::sqrt>(x); }
inline Vec<double> atan2(Vec<double> y, Vec<double> x) { return lane_by_lane<Math<double>::atan2>(y, x); }

template <class T>
struct VectorMath {
  static SSD_SHARED Vec<T> min(Vec<T> a, Vec<T> b) { return SSD_ISA::min(a, b); }
  static SSD_SHARED Vec<T> max(Vec<T> a, Vec<T> b) { return SSD_ISA::max(a, b); }
  static SSD_SHARED Vec<T> lower(Vec<T> a, Vec<T> b) { return min(a, b); }
  static SSD_SHARED Vec<T> upper(Vec<T> a, Vec<T> b) { return max(a, b); }
  // On the bits, since negative floats are negative integers, and more of the CPU's ports take integers.
  static SSD_SHARED Vec<T> positive_part(Vec<T> x) { return (Vec<T>)SSD_ISA::max((IntVec<T>)x, IntVec<T>{}); }
  static SSD_SHARED Vec<T> exp(Vec<T> x) { return SSD_ISA::exp(x); }
  static SSD_SHARED Vec<T> log(Vec<T> x) { return SSD_ISA::log(x); }
  static SSD_SHARED Vec<T> constant(double x) { return splat(static_cast<T>(x)); }
  static SSD_SHARED Vec<T> abs(Vec<T> x) { return (Vec<T>)((IntVec<T>)x & std::numeric_limits<Int<T>>::max()); }
  static SSD_SHARED Vec<T> sqrt(Vec<T> x) { return SSD_ISA::sqrt(x); }
  static SSD_SHARED Vec<T> pow(Vec<T> x, Vec<T> exponent) { return exp(exponent * log(x)); }
  static SSD_SHARED Vec<T> atan2(Vec<T> y, Vec<T> x) { return SSD_ISA::atan2(y, x); }
  static SSD_SHARED Vec<T> multiply_add(Vec<T> a, Vec<T> b, Vec<T> c) { return SSD_ISA::multiply_add(a, b, c); }
  static SSD_SHARED Vec<T> quick_exp(Vec<T> x) { return softmax_exp(x); }
  static SSD_SHARED Vec<T> quick_inverse(Vec<T> x) { return 1 / x; }
  static SSD_SHARED Vec<T> quick_log1p(Vec<T> x) {
    if constexpr (sizeof(T) == 4) {
      return log1p_polynomial<VectorMath>(x);
    } else {
      return lane_by_lane<Math<T>::quick_log1p>(x);
    }
  }
};

// While one lives, its thread takes subnormal numbers for 0. Many x86 CPUs spend a hundred cycles on each otherwise.
class FlushSubnormals {
#ifdef SSD_X86
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

template <class T>
SSD_SHARED MeasuredBox<Vec<T>> splat_box(const MeasuredBox<T>& box) {
  return {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2), splat(box.area)};
}

template <class V>
SSD_SHARED MeasuredBox<Lane<V>> box_in_lane(const MeasuredBox<V>& boxes, int lane) {
  return {boxes.x1[lane], boxes.y1[lane], boxes.x2[lane], boxes.y2[lane], boxes.area[lane]};
}

template <class T>
SSD_SHARED Variances<Vec<T>> splat_variances(const Variances<double>& variances) {
  return {splat<T>(variances.centre), splat<T>(variances.size)};
}

}  // namespace ssd::SSD_ISA

namespace ssd {
template <>
struct Math<SSD_ISA::Vec<float>> : SSD_ISA::VectorMath<float> {};
template <>
struct Math<SSD_ISA::Vec<double>> : SSD_ISA::VectorMath<double> {};
}  // namespace ssd
