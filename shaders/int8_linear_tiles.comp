#version 460
#include "common/int8_linear_tiles.glsl"
