// The `a` of a convolution, read from an image whose channels come last. A line is the window at
// one place of the result, and its elements are the channels under each tap in turn. Lines run
// along k, or across it for the weight's gradient.
//
// A position is an offset in quads and three coordinates. That of a quad is the sum of its line's
// and its item's, so a tile finds each of those once. Sums may wrap round, to be negative.
const uvec4 NOWHERE = uvec4(0, 1u << 30, 0, 0);

#define TRIPLE(name) \
  uvec3(p.extras.windows.name[0], p.extras.windows.name[1], p.extras.windows.name[2])

uvec3 image_sizes;

// The digits of `index`, lowest first, and what is left of it.
uvec4 digits_of(uint index, uvec3 radices) {
  uvec4 digits = uvec4(index);
  [[unroll]] for (uint i = 0; i < 3; ++i) {
    digits[i + 1] = digits[i] / radices[i];
    digits[i] -= digits[i + 1] * radices[i];
  }
  return digits;
}

uvec4 position_of(uint image, uvec3 pixel, uint quad) {
  uint index = ((image * image_sizes.z + pixel.z) * image_sizes.y + pixel.y) * image_sizes.x;
  return uvec4((index + pixel.x) * p.extras.windows.pixel_quads + quad, pixel);
}

// Of a line or an item, counted as in a place of the step at `k`.
uvec4 locate(Tile tile, uint k, bool is_line, uint index) {
  bool is_side = is_line == A_ALONG_K;
  index += is_side ? 0 : k;
  bool exists = index < (is_side ? tile.target.rows : tile.depth);
  index +=
      is_side ? p.extras.windows.first_row + tile.row : p.extras.windows.first_k + tile.start.y;
  uvec4 position;
  if (is_line) {
    uvec4 place = digits_of(index, TRIPLE(places));
    position = position_of(place.w, place.xyz * TRIPLE(strides) + TRIPLE(origin), 0);
  } else {
    uvec4 item = digits_of(index / 4, uvec3(p.extras.windows.tap_quads, TRIPLE(taps).xy));
    position = position_of(0, item.yzw * TRIPLE(dilations), item.x);
  }
  return exists ? position : NOWHERE;
}

// What is outside the image reads zeros from elsewhere, so that no load waits behind a branch.
Address address_in_image(Tile tile, uvec4 position) {
  bool is_inside = all(lessThan(position.yzw, image_sizes));
  return is_inside ? at(tile.a, position.x, 4 * ITEM_BYTES) : Address(p.extras);
}

shared uvec4 line_positions[WINDOWED ? (A_ALONG_K ? TILE_M : TILE_K) : 1];
shared uvec4 quad_positions[WINDOWED ? (A_ALONG_K ? TILE_K : TILE_M) / 4 : 1];

void locate_all(Tile tile, uint k, bool lines) {
  uint count = lines ? line_positions.length() : quad_positions.length();
  [[unroll]] for (uint first = 0; first < count; first += THREADS) {
    uint i = first + gl_LocalInvocationIndex;
    if (i >= count) continue;
    if (lines) {
      line_positions[i] = locate(tile, k, true, i);
    } else {
      quad_positions[i] = locate(tile, k, false, 4 * i);
    }
  }
}

// Barriers must part this from the fetches of that step, and of the one before.
void locate_step(Tile tile, uint k) {
  locate_all(tile, k, !A_ALONG_K);
}

void locate_first_step(Tile tile, uint k) {
  image_sizes = TRIPLE(sizes);
  locate_all(tile, 0, A_ALONG_K);
  locate_step(tile, k);
  barrier();
}

// Of a place in the step that was last located.
Address located_address(Tile tile, uvec2 place) {
  return address_in_image(tile, line_positions[place.x] + quad_positions[place.y / 4]);
}
