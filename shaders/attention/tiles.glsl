// What attention's matrix kernels share. A workgroup takes TILE_TOKENS tokens of one query head
// through the gathered keys, TILE_KEYS at a time. See attention_gather.comp.
#include "attention.glsl"

struct Tile {
  uint sequence;
  uint query_head;
  uint token;
  uint tokens;
  Band band;
  Address k;
  Address v;
  uint first_key;  // starts a tile of keys
  uint end_key;
};

// False for a surplus workgroup.
bool find_tile(out Tile tile) {
  uint query_heads = p.heads * p.group;
  uint tiles = ceil_div(p.tokens, TILE_TOKENS);
  tile.query_head = group_index() % query_heads;
  tile.sequence = group_index() / query_heads / tiles;
  if (tile.sequence >= p.sequences) return false;
  // The last tokens have the most to do, so they start first.
  tile.token = (tiles - 1 - group_index() / query_heads % tiles) * TILE_TOKENS;
  tile.tokens = min(TILE_TOKENS, p.tokens - tile.token);
  tile.band = band_of(tile.sequence);
  uint64_t row = (uint64_t(tile.sequence) * p.heads + tile.query_head / p.group) * p.gathered;
  tile.k = p.k_gathered + row * K_PADDED * 2;
  tile.v = p.v_gathered + row * V_PADDED * 2;
  tile.first_key = keys_of(tile.band, tile.token).x / TILE_KEYS * TILE_KEYS;
  tile.end_key = keys_of(tile.band, tile.token + tile.tokens - 1).y;
  return true;
}
