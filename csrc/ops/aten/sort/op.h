// The sort family's kernels. Their tensors are contiguous.
#pragma once

#include "device/generator.h"
#include "ops/common.h"
#include "ops/lines.h"
#include "shaders/sort/parameters.h"

namespace gpuops::ops::sort {

namespace shader = shaders::sort;

struct Sorting {
  Address source;
  Address values;
  Address indices;
  at::ScalarType type;
  Lines lines;
  int64_t kept;  // of each line
  bool descending = false;
  bool low_words_only = false;  // orders int64 by its low 32 bits, as unsigned
};

// Stable, with NaN as the largest value.
void record_sort(runtime::Launch& launch, const Sorting& sorting);

// The first `kept` values in order along `dim`, and their indices. `self` may have any strides.
std::tuple<Tensor, Tensor> first_in_order(const Tensor& self, int64_t dim, int64_t kept,
                                          bool descending);

// `sequences` has one row, or one for each row of `values`, and their dtype.
void launch_search(const Tensor& sequences, const Tensor& values, const Tensor& result,
                   uint32_t question, bool invert = false);

struct Bins {
  int64_t count;
  bool are_the_values = false;
  float low = 0;
  float high = 1;
  Tensor range;  // two floats that replace those
};

// The counts, as int32.
Tensor count_into_bins(const Tensor& values, const Bins& bins);

// See shaders/sort/multinomial_race.comp.
Tensor race_speeds(const Tensor& weights, device::Philox philox);

// A later read raises `message`, which must live for ever, if any of `values` is zero. They have at
// most one dimension, of any stride.
void assert_nonzero(const Tensor& values, const char* message);

}  // namespace gpuops::ops::sort
