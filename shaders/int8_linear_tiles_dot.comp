#version 460
#define PACKED_DOT
#include "common/int8_linear_tiles.glsl"
