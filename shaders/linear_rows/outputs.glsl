// Finishes a pair of columns of one row in each thread. The results are stored, and the epilogue
// goes on from them as they were stored, so it gives the bits of the kernels that it stands for.
#include "../kv_cache/slots.glsl"
#include "../layers/gate.glsl"
#include "../layers/rotary.glsl"

const uint RESULT_TYPE = FLOAT_RESULT ? FLOAT32 : TYPE;
const bool GATES = EPILOGUE == SILU_GATE || EPILOGUE == GELU_GATE;

// A thread's place, and what it loads before the sums, so that nothing is waited for after them.
struct Output {
  bool exists;
  uint row;   // in the tile
  uint pair;  // likewise
  uvec2 columns;
  vec2 addends;
  vec2 adapted;
  vec2 operands[2];
  Address finished;
  Address slot;
  uvec2 head;  // its items, and the bytes to the next
} own;

Outlet outlet;
Address operands[2];
uint angle_row;

float adapter_sum(uint side, uint row, uint column) {
  Adapter adapter = p.extras.adapters[TWINS ? side : part_index];
  Address hidden = adapter.hidden + uint64_t(row) * adapter.hidden_row * ITEM_BYTES;
  Address up = adapter.up + uint64_t(column) * adapter.up_row * ITEM_BYTES;
  float sum = 0;
  for (uint v = 0; v * VECTOR_ITEMS < adapter.rank; ++v) {
    sum += dot_of(load_items(TYPE, hidden, v, adapter.rank, WHOLE_RANKS),
                  load_items(TYPE, up, v, adapter.rank, WHOLE_RANKS));
  }
  return sum;
}

void fetch_for_side(uint side, uint row, uint column) {
  Part part = parts[side];
  if (ADDEND_TYPE != ABSENT) {
    uint64_t index = uint64_t(row) * part.addend_row + uint64_t(column) * part.addend_column;
    own.addends[side] =
        load_float(ADDEND_TYPE, part.addend + index * (ADDEND_TYPE == FLOAT32 ? 4 : 2), 0);
  }
  if (ADAPTED) own.adapted[side] = adapter_sum(side, row, column);
  if (EPILOGUE == RESIDUAL)
    own.operands[0][side] = load_float(TYPE, at(operands[0], row, part.n * ITEM_BYTES), column);
  [[unroll]] for (uint i = 0; EPILOGUE == ROPE && i < 2; ++i) {
    own.operands[i][side] =
        load_float(ANGLE_TYPE, operands[i], row * angle_row + column % (2 * GAP));
  }
}

void fetch_outlet() {
  if (EPILOGUE == NOTHING && INDEX_BYTES == 0) return;
  outlet = p.extras.outlets[part_index];
  operands = p.extras.operands;
  angle_row = p.extras.angle_row;
}

// The last threads have the least to stage.
void start_output() {
  uint place = THREADS - 1 - thread;
  uint pairs = p.turns * 2 * TEAMS;
  own.row = TILE_M == 1 ? uint(place >= pairs) : place / pairs;
  own.pair = place - own.row * pairs;
  own.columns = uvec2(column_of(first_pair + own.pair, 0), column_of(first_pair + own.pair, 1));
  own.exists = own.row < rows && first_pair + own.pair < count_pairs(parts[0].n) &&
               own.columns.x < parts[0].n;
  own.addends = own.adapted = vec2(0);
  own.finished = own.slot = 0;
  if (!own.exists) return;
  uint row = first_row + min(own.row, rows - 1);
  [[unroll]] for (uint side = 0; side < 2; ++side)
    fetch_for_side(side, row, min(own.columns[side], parts[0].n - 1));
  if (EPILOGUE != NOTHING) own.finished = outlet.finished;
  if (INDEX_BYTES > 0) {
    Slots slots = outlet.slots;
    own.slot = slot_address(slots, row, INDEX_BYTES, RING, Address(p.extras));
    own.head = uvec2(slots.head_items, slots.head_bytes);
  }
}

void store_result(Part part, uint row, uint column, float x) {
  uint64_t index = uint64_t(row) * part.result_row + uint64_t(column) * part.result_column;
  if (RESULT_TYPE == TYPE) {
    store_float(part.result + index * ITEM_BYTES, 0, x);
  } else {
    Float(part.result + index * 4).value = x;
  }
}

void finish(vec2 results) {
  uint row = first_row + own.row;
  Part part = parts[0];
  vec2 finished = vec2(as_stored(TYPE, results.x), as_stored(TYPE, results.y));
  if (GATES) {
    vec4 slope;
    float open = opening(EPILOGUE == GELU_GATE, finished.xxxx, slope).x;
    store_float(at(own.finished, row, (TWINS ? part.n : GAP) * ITEM_BYTES), own.columns.x,
                finished.x * open * finished.y);
  }
  if (EPILOGUE == RESIDUAL) finished += own.operands[0];
  if (EPILOGUE == ROPE && own.finished != 0)
    finished = turned(finished, own.operands[0], own.operands[1]);
  uint column = own.columns.x;
  [[dont_unroll]] for (uint side = 0; side < 2 && column < part.n; ++side) {
    store_result(part, row, column, results.x);
    if (EPILOGUE != NOTHING && !GATES && own.finished != 0)
      store_float(at(own.finished, row, part.n * ITEM_BYTES), column, finished.x);
    if (INDEX_BYTES > 0 && own.slot != 0)
      store_float(at(own.slot, column / own.head.x, own.head.y), column % own.head.x, finished.x);
    part = parts[1];
    column = own.columns.y;
    results = results.yx;
    finished = finished.yx;
  }
}
