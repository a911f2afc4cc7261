// The associative operations of scans and of scatters that accumulate.
#ifndef GPUOPS_SHADERS_COMBINE_H
#define GPUOPS_SHADERS_COMBINE_H
#include "../common/interface.h"

BEGIN_FAMILY(combine);

const uint SUM = 0;
const uint PRODUCT = 1;
const uint MAXIMUM = 2;
const uint MINIMUM = 3;
const uint LOG_SUM_EXP = 4;

END_FAMILY;
#endif
