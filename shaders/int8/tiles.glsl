// The packed layout: int8 [row tiles, column tiles, tile_rows, tile_columns], contiguous.
// Mirrors `Tiles` in csrc/ops/int8/packed.h.
struct Tiles {
  Address data;
  uint tile_rows;
  uint tile_columns;
  uint column_tiles;
  uint padded_rows;
};

// Where `row` starts in the first column tile. The next is `tile_bytes` further on.
Address tile_row_address(Tiles tiles, uint row) {
  uint row_tile = row / tiles.tile_rows;
  uint64_t tile = uint64_t(row_tile) * tiles.column_tiles;
  return tiles.data +
         (tile * tiles.tile_rows + (row - row_tile * tiles.tile_rows)) * tiles.tile_columns;
}

uint tile_bytes(Tiles tiles) {
  return tiles.tile_rows * tiles.tile_columns;
}
