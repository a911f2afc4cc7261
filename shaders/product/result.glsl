// The epilogue, which turns the sums of a matrix product into its result: alpha * sums + beta *
// addend, or as EPILOGUE says.
#include "parameters.h"
#include "../common/floats.glsl"
#include "../layers/gate.glsl"

PUSH_CONSTANTS(Parameters);

// A part of the result, from its first element on.
struct Target {
  Address result;
  Address addend;
  uint rows;
  uint columns;
};

bool has(uint option) {
  return (p.options & option) != 0;
}

uint count_splits() {
  return ONE_LAYER ? 1 : ceil_div(max(p.k, 1), p.split_k);
}

uint result_bytes() {
  return has(FLOAT_RESULT) ? 4 : ITEM_BYTES;
}

uint addend_bytes() {
  return has(FLOAT_ADDEND) ? 4 : ITEM_BYTES;
}

uint64_t wide_product(uint a, uint b) {
  return uint64_t(a) * b;
}

Target target_at(uint batch, uint row, uint column, uint rows, uint columns) {
  uint64_t result = wide_product(batch, p.result_batch) + wide_product(row, p.result_row) +
                    wide_product(column, p.result_column);
  uint64_t addend = wide_product(batch, p.addend_batch) + wide_product(row, p.addend_row) +
                    wide_product(column, p.addend_column);
  return Target(p.result + result * result_bytes(), p.addend + addend * addend_bytes(), rows,
                columns);
}

// Columns past the last repeat it, so that no load waits behind a branch.
vec4 scaled_addend(Target target, uint row, uint column) {
  if (!has(ADDEND)) return vec4(0);
  vec4 x;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    uint64_t index = wide_product(row, p.addend_row) +
                     wide_product(min(column + i, target.columns - 1), p.addend_column);
    Address address = target.addend + index * addend_bytes();
    x[i] =
        TYPE != FLOAT32 && !has(FLOAT_ADDEND) ? load_float(TYPE, address, 0) : Float(address).value;
  }
  return p.beta * x;
}

// A gate multiplies the product as it would have been stored, which gives gated_activation's bits.
vec4 combined(vec4 sums, vec4 addend) {
  if (EPILOGUE == ADDED || !has(ADDEND)) return fma(vec4(p.alpha), sums, addend);
  [[unroll]] for (uint i = 0; i < 4; ++i)
    sums[i] = as_stored(TYPE, sums[i]);
  vec4 slope;
  return addend * opening(EPILOGUE == GELU_GATE, addend, slope) * sums;
}

// With ROW_ADDENDS. A place outside the target gives another's.
uvec4 fetch_addend(Target target, uint row, uint column) {
  uint64_t index =
      wide_product(min(row, target.rows - 1), p.addend_row) + min(column, target.columns - 4);
  if (has(FLOAT_ADDEND)) return Vector(target.addend + index * 4).value;
  return Pair(target.addend + index * 2).value.xyxy;
}

vec4 scaled_addend(uvec4 fetched) {
  if (!has(ADDEND)) return vec4(0);
  return p.beta * (has(FLOAT_ADDEND) ? uintBitsToFloat(fetched) : get_quad(fetched, 0));
}

// Whether the target is whole, aligned quads, and has the same addend in every row.
bool is_plain(Target target) {
  uint skew = (uint(target.result) | p.result_row * result_bytes()) & (4 * result_bytes() - 1);
  return skew == 0 && p.result_column == 1 && target.columns % 4 == 0 && p.addend_row == 0;
}

// Into a plain target. `bias` is the scaled addend of these columns.
void store_plain(Target target, uint row, uint column, vec4 sums, vec4 bias) {
  if (row >= target.rows || column >= target.columns) return;
  vec4 x = combined(sums, bias);
  uint64_t index = wide_product(row, p.result_row) + column;
  if (TYPE != FLOAT32 && !has(FLOAT_RESULT)) {
    Pair(target.result + index * 2).value = uvec2(pack_pair(x.xy), pack_pair(x.zw));
  } else {
    Vector(target.result + index * 4).value = floatBitsToUint(x);
  }
}

// Into any target.
void store_checked(Target target, uint row, uint column, vec4 sums) {
  if (row >= target.rows || column >= target.columns) return;
  vec4 x = combined(sums, scaled_addend(target, row, column));
  uint64_t index = wide_product(row, p.result_row) + wide_product(column, p.result_column);
  [[unroll]] for (uint i = 0; i < 4; ++i, index += p.result_column) {
    if (column + i >= target.columns) continue;
    if (TYPE != FLOAT32 && !has(FLOAT_RESULT)) {
      store_float(target.result + index * 2, 0, x[i]);
    } else {
      Float(target.result + index * 4).value = x[i];
    }
  }
}
