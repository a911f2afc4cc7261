// GradScaler's rule, on one thread: the scale backs off after an overflow, and grows after
// `interval` steps without one, unless that would make it infinite.
#include "parameters.h"

PUSH_CONSTANTS(ScaleParameters);

void main() {
  float scale = Float(p.scale).value;
  int good_steps = int(Word(p.good_steps).value) + 1;
  if (Float(p.found_infinity).value != 0) {
    scale *= p.backoff;
    good_steps = 0;
  } else if (good_steps == p.interval) {
    float grown = scale * p.growth;
    if (!isinf(grown) && !isnan(grown)) scale = grown;
    good_steps = 0;
  }
  Float(p.scale).value = scale;
  Word(p.good_steps).value = uint(good_steps);
}
