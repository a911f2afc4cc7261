// The formats of a packed weight. See decoder.glsl.
#ifndef GPUOPS_SHADERS_FORMATS_H
#define GPUOPS_SHADERS_FORMATS_H
#include "../common/interface.h"

BEGIN_FAMILY(common);

const uint FLOATS = 0;
const uint INT8_TILES = 1;
const uint INT4_GROUPS = 2;

struct Weight {
  Address codes;
  Address terms[2];  // what else the format has, such as scales
  uint columns;      // padded to whole groups
  uint group;        // the columns of a row that lie together, or share their terms
  uint band;         // the rows whose groups are interleaved
};

END_FAMILY;
#endif
