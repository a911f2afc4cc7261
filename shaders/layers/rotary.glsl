// Rotates an element of a head's first half with its partner in the second. Each has its own angle.
vec2 turned(vec2 x, vec2 cosines, vec2 sines) {
  return fma(x, cosines, vec2(-x.y, x.x) * sines);
}
