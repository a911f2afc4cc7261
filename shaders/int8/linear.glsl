// What int8_linear's kernels share.
//
//   result[m, n] = sX sW acc + sX oW sumX + oX sW sumW + k oX oW + bias,  acc = X[m, :] . W[n, :]
//
// Both operands' codes lie in 64 x 32 tiles padded with zeros. The integer sums are exact and the
// rest is one fixed expression, so every kernel gives the same bits.
// Grid: a workgroup for each TILE_M x TILE_N results.
#include "linear.h"
#include "../product/bands.glsl"
#include "../common/floats.glsl"
#include "correction.glsl"

const uint PACK_BYTES = PACK_ROWS * PACK_COLUMNS;

PUSH_CONSTANTS(Parameters);

// For the tile's rows, then its columns: scale, offset, sum of codes, and a column's bias.
shared vec4 terms[TILE_M + TILE_N];
shared int own_sums[TILE_M + TILE_N];

uint column_packs() {
  return ceil_div(p.k, PACK_COLUMNS);
}

// Where a row starts in its first tile.
Address codes_of_row(Operand operand, uint row) {
  return operand.codes + uint64_t(row / PACK_ROWS) * column_packs() * PACK_BYTES +
         row % PACK_ROWS * PACK_COLUMNS;
}

// False for a surplus workgroup.
bool find_tile(out uvec2 corner) {
  uint tile_rows = ceil_div(p.m, TILE_M);
  uint tile_columns = ceil_div(p.n, TILE_N);
  if (group_index() >= tile_rows * tile_columns) return false;
  corner = banded_tile(group_index(), tile_rows, tile_columns) * uvec2(TILE_M, TILE_N);
  return true;
}

vec4 load_term(uvec2 corner, uint i) {
  bool of_x = i < TILE_M;
  uint row = of_x ? min(corner.x + i, p.m - 1) : min(corner.y + i - TILE_M, p.n - 1);
  vec4 term = vec4(Float(at(of_x ? p.x.scale : p.w.scale, row, 4)).value,
                   Float(at(of_x ? p.x.offset : p.w.offset, row, 4)).value, 0, 0);
  if (!OWN_SUMS) term.z = float(int(Word(at(of_x ? p.x.sums : p.w.sums, row, 4)).value));
  if (BIAS_TYPE != ABSENT) term.w = load_float(BIAS_TYPE, p.bias, of_x ? 0 : row);
  return term;
}

// A barrier must follow.
void load_terms(uvec2 corner) {
  for (uint i = gl_LocalInvocationIndex; i < TILE_M + TILE_N; i += THREADS)
    terms[i] = load_term(corner, i);
}

// `index` counts the tile's rows, then its columns.
vec4 terms_of(uint index) {
  vec4 term = terms[index];
  if (OWN_SUMS) term.z = float(own_sums[index]);
  return term;
}

Address result_row(uint row) {
  return p.result + uint64_t(row) * p.result_stride * ITEM_BYTES;
}

void store_result(uvec2 corner, uint row, uint column, int product) {
  if (corner.x + row >= p.m || corner.y + column >= p.n) return;
  store_float(result_row(corner.x + row), corner.y + column,
              corrected(terms_of(row), terms_of(TILE_M + column), product, p.k));
}
