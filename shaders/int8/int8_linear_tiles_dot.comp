#version 460
#define PACKED_DOT
#include "int8_linear_tiles.glsl"
