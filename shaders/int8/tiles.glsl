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
