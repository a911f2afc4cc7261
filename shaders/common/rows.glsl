Address row_address(Rows rows, uint row) {
  uint index = rows.first + row;
  if (index < rows.run_length) return rows.address + index * rows.row_stride;
  uint run = index / rows.run_length;
  return rows.address + run * rows.run_stride + (index - run * rows.run_length) * rows.row_stride;
}
