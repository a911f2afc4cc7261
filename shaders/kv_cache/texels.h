// Where a cache's elements lie in its 3-D images.
//
// A texel is four elements of a head, with zeros past its end. x runs along the head, and y along a
// page of consecutive positions. Pages are numbered by sequence, head and position, and follow each
// other along z. Where there are more than z allows, several lie side by side along x.
#ifndef GPUOPS_SHADERS_TEXELS_H
#define GPUOPS_SHADERS_TEXELS_H
#include "../common/interface.h"

BEGIN_FAMILY(common);

struct Pages {
  uint position_bits;  // a page has 2^this positions
  uint abreast_bits;   // 2^this pages lie side by side
  uint of_head;
  uint of_sequence;
};

END_FAMILY;
#endif
