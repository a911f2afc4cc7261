// What the gated delta rule's kernels share. For each token, with a = exp(g):
//
//   S' = a S     r = v - k S'     u = beta r     S = S' + k'u     o = q S
//
// and in reverse, with dS the gradient of S:
//
//   dS += q'do   du = k dS        dv = beta du   dS' = dS - k'dv  dS = a dS'
//   dq = S do'   dk = dS u' - S' dv'             dbeta = du r'    dg = sum(dS' * S')
//
// Each column of S or dS evolves alone, and so does each row once u and dv are known. So a team of
// threads keeps a few columns or rows in registers while the tokens go by. That takes fewer
// operations than solving a chunk by matrix products, and stays in float32.
#include "parameters.h"
#include "../common/values.glsl"

PUSH_CONSTANTS(Parameters);

const uint TEAMS = THREADS / LANES;

uint team;
uint lane;
uint sequence;
uint v_head;

void find_team() {
  team = THREAD_INDEX(LANES > 1) / LANES;
  lane = THREAD_INDEX(LANES > 1) % LANES;
}

vec2 team_sum(vec2 x) {
  [[unroll]] for (uint step = 1; step < LANES; step *= 2)
    x += subgroupShuffleXor(x, step);
  return x;
}

float team_sum(float x) {
  [[unroll]] for (uint step = 1; step < LANES; step *= 2)
    x += subgroupShuffleXor(x, step);
  return x;
}

Address value_row(Heads heads, uint token) {
  return row_of(heads, sequence, v_head, token);
}

Address key_row(Heads heads, uint token) {
  return row_of(heads, sequence, v_head / p.group, token);
}

// Zeros past the row's end.
vec4 load_quad(uint type, Address row, uint quad, uint dim) {
  uint bytes = 4 * BYTES_OF(type);
  vec4 x = get_quad(type, load_unit(row + min(quad, (dim - 1) / 4) * bytes, bytes), 0);
  return 4 * quad < dim ? x : vec4(0);
}

float beta_of(uint token) {
  return load_float(BETA_TYPE, value_row(p.problem.inputs.beta, token), 0);
}

vec2 factors_of(uint token) {
  return uintBitsToFloat(Pair(value_row(p.problem.work.factors, token)).value);
}

// Of a query and a key, from their squared lengths.
vec2 normalizers(vec2 squares) {
  return NORMALIZES ? inversesqrt(squares + 1e-6) : vec2(1);
}
