#version 460
#extension GL_EXT_bfloat16 : require
#define Element bfloat16_t
#include "../attention_nv2.glsl"
