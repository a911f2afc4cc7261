// torch's division of integers. Unless they are wide, they fit 32 bits.

// The quotient and the remainder, rounded toward zero. A compiler's own 64-bit division takes so
// much code that it spills registers.
i64vec2 truncated_division(int64_t a, int64_t b, bool is_wide) {
  if (b == 0) return i64vec2(0);
  uint64_t quotient = uint64_t(abs(a));
  uint64_t divisor = uint64_t(abs(b));
  uint64_t rest = 0;
  if (!is_wide || (quotient | divisor) >> 32 == 0) {
    rest = uint(quotient) % uint(divisor);
    quotient = uint(quotient) / uint(divisor);
  } else {
    [[dont_unroll]] for (uint bit = 0; bit < 64; ++bit) {
      rest = rest << 1 | quotient >> 63;
      quotient <<= 1;
      if (rest >= divisor) {
        rest -= divisor;
        ++quotient;
      }
    }
  }
  return i64vec2((a < 0) != (b < 0) ? -int64_t(quotient) : int64_t(quotient),
                 a < 0 ? -int64_t(rest) : int64_t(rest));
}

i64vec2 floored_division(int64_t a, int64_t b, bool is_wide) {
  i64vec2 parts = truncated_division(a, b, is_wide);
  if (parts.y != 0 && (a < 0) != (b < 0)) parts += i64vec2(-1, b);
  return parts;
}
