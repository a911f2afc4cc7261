// The constants that the matrix products share. Include it between BEGIN_ and END_CONSTANTS.
CONSTANT(3, uint, TILE_M, 64);  // a workgroup's results, and its step along k
CONSTANT(4, uint, TILE_N, 64);
CONSTANT(5, uint, TILE_K, 64);
// See matrix_tile.glsl.
CONSTANT(6, uint, SHAPE_M, 16);
CONSTANT(7, uint, SHAPE_N, 16);
CONSTANT(8, uint, SHAPE_K, 16);
CONSTANT(9, uint, GRID_M, 2);
CONSTANT(10, uint, GRID_N, 2);
CONSTANT(11, uint, WAYS, 1);
CONSTANT(12, bool, WHOLE_TILES, false);  // along all three dimensions
