#version 460
#include "int8_linear_tiles.glsl"
