// exp and log for vectors, within 2 ulp, and the box formulas on vectors of boxes.
#pragma once

#include <cmath>

#include "box.h"
#include "cpu/simd.h"

namespace ssd::SSD_ISA {

SSD_SHARED Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(SSD_X86) && defined(__FMA__)
  return SSD_X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// e^x = 2^n e^r, with |r| <= ln(2) / 2 and a minimax polynomial for e^r.
SSD_SHARED Vec<float> exp(Vec<float> x) {
  constexpr float kRounder = 12582912.f;  // adding 1.5 x 2^23 leaves the nearest integer in the low bits
  x = min(splat(89.f), max(splat(-104.f), x));
  const Vec<float> shifted = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Vec<float> r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  Vec<float> power = splat(0.00138144333f);
  for (const float term : {0.00836879693f, 0.0416683958f, 0.1666652f, 0.499999934f, 1.f, 1.f}) {
    power = multiply_add(power, r, splat(term));
  }
#ifdef __AVX512F__
  return _mm512_scalef_ps(power, n);
#else
  // In two factors, because 2^n alone may be out of range. The rounder's bits are shifted out.
  const auto exponent = (Vec<uint32_t>)shifted, half = exponent >> 1;
  return power * (Vec<float>)((half + 127) << 23) * (Vec<float>)((exponent - half + 127) << 23);
#endif
}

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

inline Vec<double> exp(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

inline Vec<double> log(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::log(x[lane]);
  return x;
}

template <class T>
struct VectorMath {
  static SSD_SHARED Vec<T> min(Vec<T> a, Vec<T> b) { return SSD_ISA::min(a, b); }
  static SSD_SHARED Vec<T> max(Vec<T> a, Vec<T> b) { return SSD_ISA::max(a, b); }
  static SSD_SHARED Vec<T> exp(Vec<T> x) { return SSD_ISA::exp(x); }
  static SSD_SHARED Vec<T> log(Vec<T> x) { return SSD_ISA::log(x); }
  static SSD_SHARED Vec<T> constant(double x) { return splat(static_cast<T>(x)); }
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
