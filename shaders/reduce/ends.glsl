// How reduce.comp makes a state of an element, and a result of a state.
#include "states.glsl"

#define COUNTS (OP == ANY || OP == ALL || OP == COUNT_NONZERO)

// Not a constant, since glslang miscompiles the negation of one with nested conditions.
bool is_real() {
  if (COUNTS) return false;
  return IS_REAL(INPUT) || IS_REAL(TYPE);
}

#define KIND Reduction(OP, is_real(), SECOND)

uvec4 state_of(uvec2 bits, uint place, uint split) {
  if (COUNTS) {
    uvec2 truth = IS_REAL(INPUT) ? bits_of(BOOL, as_real(INPUT, bits)) : uvec2(bits != uvec2(0), 0);
    return uvec4(truth, 0, 0);
  }
  if (!is_real()) return uvec4(words_of(as_integer(INPUT, bits)), place, split);
  float x = as_real(INPUT, bits);
  if (MOMENTS(OP)) return moments_of(x);
  if (OP == NAN_SUM && isnan(x)) x = 0;
  if (OP >= ONE_NORM)
    x = OP == TWO_NORM ? x * x : OP == POWER_NORM ? power(abs(x), p.exponent) : abs(x);
  return uvec4(words_of(x), place, split);
}

void store_result(uint index, uvec4 state) {
  float x = uintBitsToFloat(MOMENTS(OP) ? state.y : state.x);
  if (MOMENTS(OP) || OP == SUM) x = quotient(x, p.divisor);
  if (OP == DEVIATION || OP == TWO_NORM) x = square_root(x);
  if (OP == POWER_NORM) x = power(x, quotient(1, p.exponent));
  store_item(TYPE, at(p.result, index, BYTES_OF(TYPE)),
             is_real() ? bits_of(TYPE, x) : bits_of(TYPE, INTEGER_IN(state)));
  if (!SECOND) return;
  if (MOMENTS(OP)) {
    float mean = state.z == 0 ? FLOAT_NAN : REAL_IN(state);
    store_item(TYPE, at(p.second, index, BYTES_OF(TYPE)), bits_of(TYPE, mean));
  } else {
    Long(at(p.second, index, 8)).value = int64_t(state.w) * p.span + state.z;
  }
}
