// Where a paged cache keeps its slots: slot s of a sequence is in the block that the table names
// for page s / PAGE, and a tensor's stride of sequences leads from one block to the next.
#ifndef GPUOPS_SHADERS_BLOCKS_H
#define GPUOPS_SHADERS_BLOCKS_H
#include "../common/interface.h"

BEGIN_FAMILY(common);

struct BlockTable {
  Address address;  // contiguous int32 [sequence, page]
  Address fault;
  uint pages;
  uint blocks;
};

END_FAMILY;

#ifndef __cplusplus
#include "../common/fault.glsl"

// Lavapipe loads even in a branch that no lane takes, where the page may be any.
uint block_of(BlockTable table, uint sequence, uint page) {
  return Word(at(table.address, sequence * table.pages + min(page, table.pages - 1), 4)).value;
}

bool check_block(BlockTable table, uint block) {
  if (block >= table.blocks) raise_fault(table.fault, int(block), table.blocks);
  return block < table.blocks;
}
#endif
#endif
