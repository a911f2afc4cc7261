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

BEGIN_FAMILY(planes);

// The number of a format of planes.glsl has four fields: its planes' bits, levels and terms.
const uint LOW_SHIFT = 4;
const uint HIGH_SHIFT = 8;
const uint LEVELS_SHIFT = 12;
const uint TERMS_SHIFT = 16;

// What a code stands for, before it is scaled.
const uint UNSIGNED = 0;  // itself. Only these have an offset
const uint CENTERED = 1;  // itself, less half of its range
const uint IQ4 = 2;
const uint FLOAT4 = 3;    // twice its value as E2M1
const uint OWN_ZERO = 4;  // itself, less the lowest byte of a FLOAT, which is no part of the scale
const uint NORMAL4 = 5;
const uint FLOAT8 = 6;  // E4M3

// A record for 32 columns.
const uint EXPONENT = 0;  // a byte e, for a scale of 2^(e - 128)
const uint HALF = 1;      // a float16 scale
const uint HALVES = 2;    // that, and a float16 offset
// A record for 256: a float16 scale, then its signed factor for every 32 or 16 columns.
const uint BYTE_FOR_32 = 3;
const uint BYTE_FOR_16 = 4;
// Or a scale and a negated offset, then a factor of each: nibbles for every 16, or bytes for 32.
const uint NIBBLE_PAIRS = 5;
const uint BYTE_PAIRS = 6;
// A float32 scale for each of the weight's groups.
const uint FLOAT = 7;

#define BLOCK_COLUMNS(terms) ((terms) <= HALVES ? 32u : 256u)
#define RECORD_BYTES(terms)                 \
  ((terms) <= HALVES        ? 1u << (terms) \
   : (terms) == BYTE_FOR_32 ? 10u           \
   : (terms) == BYTE_FOR_16 ? 18u           \
                            : 20u)

END_FAMILY;
#endif
