// The interfaces of the sort family's kernels. TYPE is any of the nine dtypes.
#ifndef GPUOPS_SHADERS_SORT_H
#define GPUOPS_SHADERS_SORT_H
#include "../common/groups.h"

BEGIN_FAMILY(sort);

BEGIN_CONSTANTS;
CONSTANT(3, uint, TILE, 2048);
CONSTANT(4, uint, WAYS, 4);
CONSTANT(5, bool, WIDE_KEYS, false);  // the high word of a key counts too
CONSTANT(6, uint, RESULT_BYTES, 8);
END_CONSTANTS;

// Each row's sorted runs lie end to end, and only the last may be short.
struct Runs {
  Address records;
  uint run_length;
  uint row_length;
};

struct SortParameters {
  Address source;
  Address values;
  Address indices;
  Runs from;  // no records: the step sorts tiles of `source`
  Runs to;    // no records: it writes `values` and `indices`
  Groups groups;
  uint rows;
  uint line_length;
  uint inner;
  uint groups_per_row;
  uint padded_bits;  // log2 of a row's share of a tile
  uint descending;
};
SHADER(sort_rows, SortParameters);

// What sort_search answers.
const uint FIRST_NOT_LESS = 0;
const uint FIRST_GREATER = 1;
const uint IS_IN_SORTED = 2;
const uint IS_IN_UNSORTED = 3;

struct SearchParameters {
  Address values;
  Address sequences;
  Address result;
  Groups groups;
  uint count;
  uint values_per_sequence;
  uint line_length;
  uint question;
  uint invert;
};
SHADER(sort_search, SearchParameters);

const uint SHARED_BINS = 2048;
const uint HISTOGRAM_ITEMS = 32;  // of a thread

struct HistogramParameters {
  Address values;
  Address counts;
  Address range;  // two floats that replace `low` and `high`, or 0
  Address fault;
  Groups groups;
  uint count;
  uint bins;
  float low;
  float high;
  uint values_are_bins;
};
SHADER(histogram, HistogramParameters);

struct RaceParameters {
  Address weights;
  Address speeds;
  Address fault;
  uint64_t seed;
  uint64_t offset;
  uint64_t count;
  Groups groups;
};
SHADER(multinomial_race, RaceParameters);

struct AssertParameters {
  Address values;
  Address fault;
  uint count;
  uint stride;  // in bytes
};
SHADER(assert_nonzero, AssertParameters);

END_FAMILY;
#endif
