// Integer helpers for sizes and grids.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace gpuops {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;
constexpr int64_t kGiB = 1024 * kMiB;

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The widest load or store, up to 16 bytes, that all the ORed addresses and strides are aligned to.
constexpr int64_t widest_access(uint64_t offsets) {
  return int64_t{1} << std::countr_zero(offsets | 16);
}

}  // namespace gpuops
