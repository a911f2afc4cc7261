// See norm.glsl.
const bool CENTERED = false;
#include "norm.glsl"
