// The row and column of a product's `index`th tile. Tiles go down bands of a few rows, so that
// those running together share operands in L2.
uvec2 banded_tile(uint index, uint tile_rows, uint tile_columns) {
  const uint ROWS = 16;
  uint band_start = index / (ROWS * tile_columns) * ROWS;
  uint band_rows = min(ROWS, tile_rows - band_start);
  index -= band_start * tile_columns;
  return uvec2(band_start + index % band_rows, index / band_rows);
}
