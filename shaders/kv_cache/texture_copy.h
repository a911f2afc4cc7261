// The interface of texture_copy.comp.
#include "texels.h"

BEGIN_FAMILY(texture_copy);

BEGIN_CONSTANTS;
CONSTANT(3, bool, TO_TEXTURE, true);
CONSTANT(4, bool, VALUES, false);      // or keys
CONSTANT(5, bool, WHOLE_QUADS, true);  // each of the buffer's is contiguous and aligned
END_CONSTANTS;

struct Parameters {
  Address buffer_address;
  uint64_t strides[4];  // of [sequence, token, head, item], in bytes
  Pages pages;
  uint first_sequence;
  uint first_slot;
  uint capacity;
  uint tokens;
  uint heads;
  uint dim;
  uint threads;
};
SHADER(texture_copy, Parameters);

END_FAMILY;
