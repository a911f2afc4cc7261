// Class numbers of 8, 4 or 1 bytes. The last are unsigned.
int64_t load_target(Address targets, uint row, uint bytes) {
  if (bytes == 1) return int64_t(uint(Byte(targets + row).value));
  return load_index(targets, row, bytes);
}
