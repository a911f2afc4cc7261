// Contiguous rows in evenly spaced runs, such as logits[:, :-1]. Strides are in bytes.
struct Rows {
  Address address;
  uint64_t run_stride;
  uint64_t row_stride;
  uint run_length;
  uint first;
};

Address row_address(Rows rows, uint row) {
  uint index = rows.first + row;
  if (index < rows.run_length) return rows.address + index * rows.row_stride;
  uint run = index / rows.run_length;
  return rows.address + run * rows.run_stride + (index - run * rows.run_length) * rows.row_stride;
}
