// Applies the repetition penalty and the temperature, and finds each block's best score. A thread
// takes four tokens.
#include "parameters.h"
#include "../common/rows.glsl"
#include "../common/values.glsl"
// After values.glsl
#include "../sort/order.glsl"

PUSH_CONSTANTS(ScoreParameters);

shared uint bests[THREADS];

uint key_of(uint row, uint token) {
  uint inside = min(token, p.scores.tokens - 1);
  float score = load_float(TYPE, row_address(p.logits, row), inside);
  if (PENALIZES && uint(Byte(at(p.scores.seen, row, p.scores.tokens) + inside).value) != 0)
    score = score < 0 ? score * p.penalty : score / p.penalty;
  return token == inside ? order_key(FLOAT32, uvec2(floatBitsToUint(score / p.temperature))).x : 0;
}

void main() {
  uint thread = gl_LocalInvocationIndex;
  uint quad = group_index() * THREADS + thread;
  uint row = quad / (p.scores.blocks * BLOCK_QUADS);
  uvec4 keys;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    keys[i] =
        key_of(min(row, p.scores.rows - 1), 4 * (quad - row * p.scores.blocks * BLOCK_QUADS) + i);
  uint best = bests[thread] = max(max(keys.x, keys.y), max(keys.z, keys.w));
  barrier();
  if (row >= p.scores.rows) return;
  Vector(at(p.scores.keys, quad, 16)).value = keys;
  if (thread % BLOCK_QUADS != 0) return;
  [[unroll]] for (uint i = 1; i < BLOCK_QUADS; ++i)
    best = max(best, bests[thread + i]);
  Word(at(p.scores.bests, quad / BLOCK_QUADS, 4)).value = best;
}
