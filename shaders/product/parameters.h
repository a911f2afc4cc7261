// The interface of the matrix product's kernels. See matmul.glsl.
#ifndef GPUOPS_SHADERS_MATMUL_H
#define GPUOPS_SHADERS_MATMUL_H
#include "../formats/formats.h"

BEGIN_FAMILY(product);

// What the offsets of a grouped product cut into groups.
const uint UNGROUPED = 0;
const uint GROUPED_ROWS = 1;   // of `a` and the result; each group has its own `b`
const uint GROUPED_DEPTH = 2;  // k; each group has its own result
const uint INDEXED = 3;        // they are int64, and choose the `b` of each matrix of the batch

// What the epilogue does with the addend.
const uint ADDED = 0;
const uint SILU_GATE = 1;  // the result is the product times this activation of it
const uint GELU_GATE = 2;

BEGIN_CONSTANTS;
#include "tile_constants.h"
CONSTANT(13, uint, GROUPING, UNGROUPED);
CONSTANT(15, bool, A_ALONG_K, true);  // whether k is the contiguous dimension
CONSTANT(16, bool, B_ALONG_K, true);
CONSTANT(14, bool, ALIGNED, false);    // every line of both operands is known to start at a vector
CONSTANT(20, bool, PLAIN, false);      // every target is known to be; see is_plain
CONSTANT(21, bool, ONE_LAYER, false);  // one matrix of few rows, with k in one piece
CONSTANT(26, bool, ADAPTED, false);    // see Extras
CONSTANT(27, uint, EPILOGUE, ADDED);
CONSTANT(33, bool, WINDOWED, false);  // see windows.glsl
// matmul_khr.comp
CONSTANT(28, bool, ROW_ADDENDS, false);  // a PLAIN target's addend is whole, aligned quads too
CONSTANT(29, bool, SCALED, false);       // TYPE is bfloat16, and the matrices are float16
// Of `b`. See decoder.glsl.
CONSTANT(22, uint, FORMAT, FLOATS);
CONSTANT(23, uint, RUN, 4);
CONSTANT(24, uint, GROUP, 32);
CONSTANT(25, uint, BAND, 1);
// matrix_probe.comp
CONSTANT(32, bool, PROBES_LOADS, false);
// matmul_rows.comp
CONSTANT(19, uint, SHUFFLED, 1);  // those of a sum's threads that are in one subgroup
// matmul.comp and matmul_dots.comp
CONSTANT(30, bool, NARROW, false);
CONSTANT(31, uint, BLOCK, 32);
CONSTANT(17, uint, ROW_QUADS, 2);
CONSTANT(18, uint, COLUMN_QUADS, 2);
END_CONSTANTS;

// Bits of `options`. They change with the number of splits, and so with a sequence's length, which
// must not compile a pipeline. A result or addend that is not float32 has the operands' TYPE.
const uint FLOAT_RESULT = 1;
const uint ADDEND = 2;
const uint FLOAT_ADDEND = 4;
const uint KNOWN_RANGES = 8;  // see Extras

// The ranges of a SCALED product are words: [matrix, part of k, side] of `a`, and then of `b`.
const uint RANGE_LANES = 16;
#define RANGE_PARTS(k, along_k) \
  ((k) / ((along_k) ? 4096u : 256u) < 31u ? (k) / ((along_k) ? 4096u : 256u) + 1u : 32u)

// Axes are innermost first. A tap lies at place * stride + tap * dilation + origin.
struct Windows {
  uint sizes[3];  // of the image
  uint places[3];
  uint taps[3];
  uint strides[3];
  uint dilations[3];
  uint origin[3];
  uint pixel_quads;
  uint tap_quads;  // those of one matrix of the batch, which are whole vectors
  uint first_row;
  uint first_k;
};

// Only for a product that is grouped, ADAPTED or WINDOWED, or has KNOWN_RANGES. Any other has the
// address of its ranges in their place.
READ_ONLY IN_MEMORY(8, Extras) {
  uint zeros[4];  // a vector for windows to read outside their image
  Address ranges;
  Address known_ranges;  // of `a`, from an earlier product. Its own then cover only the adapter
  Address offsets;       // int32: where each group ends
  Address fault;
  // More of `a` and of `b` along k, which are floats. Each has the layout of the one that it
  // extends.
  Address adapters[2];
  uint adapter_lines[2];
  uint rank;
  uint choices;  // of `b`
  uint rows;     // of each, if it is packed
  Windows windows;
};

// Strides are in elements.
struct Parameters {
  Address a;
  Address b;
  Address b_terms[2];
  Address result;
  Address addend;
  ADDRESS_OF(Extras) extras;
  uint a_batch;
  uint a_line;
  uint b_batch;  // for a packed `b`, where n starts in it
  uint b_line;   // and this its padded columns
  uint result_batch;
  uint result_row;
  uint result_column;
  uint addend_batch;
  uint addend_row;
  uint addend_column;
  uint batches;  // or groups
  uint m;
  uint n;
  uint k;
  uint split_k;  // a multiple of TILE_K
  uint options;
  float alpha;
  float beta;
};
SHADER(matmul, Parameters);
SHADER(matmul_dots, Parameters);
SHADER(matmul_khr, Parameters);
SHADER(matmul_ranges, Parameters);
SHADER(matmul_rows, Parameters);
SHADER(matmul_sum_splits, Parameters);
SHADER(matrix_probe, Parameters);

struct DequantizeParameters {
  Weight weight;
  Address result;  // contiguous
  uint rows;
  uint columns;
};
SHADER(dequantize, DequantizeParameters);

END_FAMILY;
#endif
