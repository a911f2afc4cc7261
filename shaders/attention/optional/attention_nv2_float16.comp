#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Element float16_t
#include "../attention_nv2.glsl"
