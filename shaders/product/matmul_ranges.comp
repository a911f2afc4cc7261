// The range of each row of `a` and each column of `b`, for a SCALED product. See scaling.glsl.
//
// Grid: for `a` and then `b`, a workgroup for each matrix, each part of k and each TILE_M sides. If
// they lie across k, it takes TILE_N of them. RANGE_LANES threads read a vector each of one line.
#include "matmul.glsl"

const uint LINES = THREADS / RANGE_LANES;
const uint TOGETHER = 4;

shared uint ranges[RANGE_LANES * 8];

uvec4 own[2];

// A place is as in matmul.glsl. Where it is outside, this gives zeros, or values of its own sides.
void widen(Tile tile, Reader reader, bool packed, bool windowed, uint depth, uint k, uvec2 place) {
  Run run;
  if (packed) {
    run = settled(fetch_weights(tile, k, place), 1);
  } else if (windowed) {
    uvec4 position = locate(tile, k, true, place.x) + locate(tile, k, false, place.y);
    run.codes = Vector(address_in_image(tile, position)).value;
  } else if (reader.aligned) {
    uint count = count_inside(reader, k, depth, place, 8);
    run.codes =
        first_halves(Vector(count > 0 ? address_of(reader, k, place) : reader.corner).value, count);
  } else {
    run.codes = load_checked(reader, k, depth, place, 8);
  }
  [[unroll]] for (uint quad = 0; quad < 2; ++quad)
    own[quad] = max(own[quad], range_of(packed ? decode(run, quad) : get_quad(run.codes, quad)));
}

// The parts take turns along k.
void scan(Tile tile, Reader reader, bool packed, bool windowed, uint depth, uint part, uint parts) {
  uvec2 place =
      uvec2(gl_LocalInvocationIndex / RANGE_LANES, gl_LocalInvocationIndex % RANGE_LANES * 8);
  uint step = reader.along_k ? 8 * RANGE_LANES : LINES;
  for (uint k = part * TOGETHER * step; k < depth; k += parts * TOGETHER * step) {
    [[unroll]] for (uint i = 0; i < TOGETHER; ++i)
      widen(tile, reader, packed, windowed, depth, k,
            place + (reader.along_k ? uvec2(0, i * step) : uvec2(i * step, 0)));
  }
}

uint sides_at_once(bool of_b) {
  return (of_b ? B_ALONG_K : A_ALONG_K) ? TILE_M : TILE_N;
}

uint count_groups(bool of_b) {
  return count_matrices(of_b) * count_parts(of_b) * ceil_div(of_b ? p.n : p.m, sides_at_once(of_b));
}

void find_ranges(bool of_b, uint index) {
  uint sides = of_b ? p.n : p.m;
  uint blocks = ceil_div(sides, sides_at_once(of_b));
  uint first = index % blocks * sides_at_once(of_b);
  uint part = index / blocks % count_parts(of_b);
  uint batch = index / blocks / count_parts(of_b);
  uint count = min(sides - first, sides_at_once(of_b));
  Tile tile = tile_at(batch, batch, uvec2(first), 0, p.k, Target(0, 0, count, count));
  Reader reader = reader_of(tile, of_b);

  uint thread = gl_LocalInvocationIndex;
  for (uint i = thread; i < ranges.length(); i += THREADS) ranges[i] = 0;
  own[0] = own[1] = uvec4(0);
  if (WINDOWED) image_sizes = TRIPLE(sizes);
  scan(tile, reader, PACKED && of_b, WINDOWED && !of_b, !of_b && has(KNOWN_RANGES) ? 0 : p.k, part,
       count_parts(of_b));
  if (ADAPTED)
    scan(tile, adapter_of(tile, of_b), false, false, p.extras.rank, part, count_parts(of_b));
  barrier();
  if (reader.along_k) {
    atomicMax(ranges[thread / RANGE_LANES], largest_of(max(own[0], own[1])));
  } else {
    [[unroll]] for (uint i = 0; i < 8; ++i)
      atomicMax(ranges[thread % RANGE_LANES * 8 + i], own[i / 4][i % 4]);
  }
  barrier();
  for (uint i = thread; i < count; i += THREADS)
    Word(range_address(of_b, batch, part, first + i)).value = ranges[i];
}

void main() {
  uint index = group_index();
  if (index < count_groups(false)) {
    find_ranges(false, index);
  } else if (index - count_groups(false) < count_groups(true)) {
    find_ranges(true, index - count_groups(false));
  }
}
