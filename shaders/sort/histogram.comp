// Counts contiguous values into equal bins, whose 32-bit counts start at zero. Integer atomics give
// the same result in any order. Few bins are counted in shared memory first.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/values.glsl"
PUSH_CONSTANTS(HistogramParameters);

shared uint counts[SHARED_BINS];

// p.bins for a value outside the range.
uint bin_of(uvec2 bits, float low, float high) {
  if (p.values_are_bins != 0) return uint(min(uint64_t(as_integer(TYPE, bits)), uint64_t(p.bins)));
  float x = as_real(TYPE, bits);
  if (!(x >= low && x <= high)) return p.bins;
  // A driver's division is not exact, and values often lie right on an edge.
  precise float scaled = (x - low) * float(p.bins);
  float width = high - low;
  float bin = floor(scaled / width);
  bin += (bin + 1) * width <= scaled ? 1 : bin * width > scaled ? -1 : 0;
  return min(uint(bin), p.bins - 1);
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint thread = gl_LocalInvocationIndex;
  float low = load_optional(p.range, p.counts, p.low);
  float high = load_optional(p.range == 0 ? p.range : p.range + 4, p.counts, p.high);
  if (isnan(high - low) || isinf(low) || isinf(high)) {
    if (thread == 0) raise_fault(p.fault, 0, 0);
    return;
  }
  if (low == high) {
    low -= 1;
    high += 1;
  }

  uint shared_bins = p.bins <= SHARED_BINS ? p.bins : 0;
  for (uint bin = thread; bin < shared_bins; bin += THREADS) counts[bin] = 0;
  barrier();
  uint first = (p.groups.first + group_index()) * THREADS * HISTOGRAM_ITEMS;
  uint count = min(p.count - first, THREADS * HISTOGRAM_ITEMS);
  for (uint i = thread; i < count; i += THREADS) {
    uint bin = bin_of(load_item(TYPE, at(p.values, first + i, BYTES_OF(TYPE))), low, high);
    if (bin < shared_bins) {
      atomicAdd(counts[bin], 1);
    } else if (bin < p.bins) {
      atomicAdd(Word(at(p.counts, bin, 4)).value, 1);
    }
  }
  barrier();
  for (uint bin = thread; bin < shared_bins; bin += THREADS) {
    if (counts[bin] != 0) atomicAdd(Word(at(p.counts, bin, 4)).value, counts[bin]);
  }
}
