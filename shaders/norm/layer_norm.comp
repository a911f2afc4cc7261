// See norm.glsl.
const bool CENTERED = true;
#include "norm.glsl"
