// The dtypes of device tensors that interface.h does not name.
#ifndef GPUOPS_SHADERS_TYPES_H
#define GPUOPS_SHADERS_TYPES_H
#include "interface.h"

BEGIN_FAMILY(common);

const uint UINT8 = 5;
const uint BOOL = 6;
const uint INT16 = 7;
const uint INT32 = 8;
const uint INT64 = 9;

END_FAMILY;
#endif
