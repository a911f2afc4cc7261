// A few rows of `a` times the transpose of a weight, whose time is that of reading the weight.
//
// A workgroup stages TILE_K items of its rows in shared memory, in the form that its arithmetic
// wants. A team of LANES threads then takes two pairs of columns in each of its turns, and each
// thread a run of those four in each step. With PREFETCH, the next step's are on their way. The
// order of a sum depends on LANES and TILE_K alone.
//
// A decoding step is quicker if the code of a whole layer fits the instruction cache, so what runs
// only once stays a loop where it can.
//
// The includer has inputs.glsl and outputs.glsl, and defines `Sum`, `Sums`, `sums[SUM_ROWS]` and:
//   void start()                    comes before a barrier
//   void stage(uint start)          may have barriers
//   uvec2 place_of_run(uint i)      the column among the four, and the run in the step
//   void multiply(Run[4], uint)     adds to `sums`, for the step from that staged run on
//   vec2 results_of(Sums, Sums)     from the totals of a thread's pair, in its row and in the last

const uint SUBTEAMS = LANES / SHUFFLED;
const uint LINE = MOST_TURNS * TEAMS * 4;

shared Sum partial[SUM_ROWS * SUBTEAMS * LINE];

Run next[4];

uint expert_row(uint choice) {
  int64_t index = Long(at(p.choices, choice, 8)).value;
  return uint(clamp(index, int64_t(0), int64_t(p.experts - 1))) * p.expert_rows;
}

// Beyond the weight's edges it reads its last row or run.
void fetch(uint turn, uint step) {
  uint pair = first_pair + 2 * (turn * TEAMS + thread / LANES);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    uvec2 place = place_of_run(i);
    uint k = min(step + place.y * RUN, (depth - 1) / RUN * RUN);
    uint choice = SUMS_CHOICES ? k / p.k : 0;
    k -= choice * p.k;
    Part part = parts[0];
    if (TWINS) part.codes = place.x % 2 == 1 ? parts[1].codes : part.codes;
    if (TWINS && i % 2 == 1) part.terms = parts[1].terms;
    uint row = part.first_row + min(column_of(pair + place.x / 2, place.x % 2), part.n - 1);
    if (CHOICES > 0) row += expert_row(SUMS_CHOICES ? first_row * CHOICES + choice : first_row);
    next[i] =
        FORMAT == FLOATS
            ? run_of(Vector(at(at(part.codes, row, p.line * ITEM_BYTES), k, ITEM_BYTES)).value,
                     uvec2(0), 1)
            : fetch_run(Weight(part.codes, part.terms, p.line, GROUP, BAND), row, k);
  }
}

void add_partial(uint row, uint turn, uint column, Sum sum, bool is_first) {
  uint place = (row * SUBTEAMS + thread % LANES / SHUFFLED) * LINE +
               (turn * TEAMS + thread / LANES) * 4 + column;
  partial[place] = is_first ? sum : partial[place] + sum;
}

// The first two exchanges each leave a thread half of its columns.
void add_up(uint turn, bool is_first) {
  [[unroll]] for (uint row = 0; row < SUM_ROWS; ++row) {
    Sums all = sums[row];
    if (SHUFFLED == 1) {
      [[unroll]] for (uint i = 0; i < 4; ++i)
        add_partial(row, turn, i, all[i], is_first);
      continue;
    }
    all = (thread & 2u) != 0 ? all.zwxy : all;
    all.xy += subgroupShuffleXor(all.zw, 2);
    all.xy = (thread & 1u) != 0 ? all.yx : all.xy;
    Sum sum = all.x + subgroupShuffleXor(all.y, 1);
    [[unroll]] for (uint step = 4; step < SHUFFLED; step *= 2)
      sum += subgroupShuffleXor(sum, step);
    if (thread % SHUFFLED < 4) add_partial(row, turn, thread % 4, sum, is_first);
  }
}

void clear_sums() {
  [[unroll]] for (uint row = 0; row < SUM_ROWS; ++row)
    sums[row] = Sums(0);
}

// All turns are one loop, since each further one makes NVIDIA copy the runs again.
void take_turns(uint start, uint end) {
  uint turn = 0;
  uint k = start;
  clear_sums();
  [[dont_unroll]] do {
    if (!PREFETCH) fetch(turn, k);
    Run runs[4];
    [[unroll]] for (uint i = 0; i < 4; ++i)
      runs[i] = settled(next[i], min(p.turns, 1));
    bool ends_turn = k + STEP >= end;
    uvec2 coming = !ends_turn           ? uvec2(turn, k + STEP)
                   : turn + 1 < p.turns ? uvec2(turn + 1, start)
                                        : uvec2(0, end);
    if (PREFETCH && coming.y < depth) fetch(coming.x, coming.y);
    if (k + place_of_run(0).y * RUN < depth) multiply(runs, (k - start) / RUN);
    if (ends_turn) {
      add_up(turn++, start == 0);
      clear_sums();
    }
    k = coming.y;
  } while (turn < p.turns);
}

Sums totals_of(uint row) {
  Sums totals = Sums(0);
  [[unroll]] for (uint i = 0; i < 2 * SUBTEAMS; ++i)
    totals[i % 2] += partial[(row * SUBTEAMS + i / 2) * LINE + 2 * own.pair + i % 2];
  return totals;
}

void main() {
  if (!find_tile()) return;
  fetch_inputs();
  if (PREFETCH) fetch_outlet();
  if (PREFETCH) fetch(0, 0);
  start();
  // Without this, a compiler puts some of those loads off until others have arrived.
  barrier();
  for (uint row = 0; NORMALIZES && row < rows; ++row) sum_squares(row);
  if (NORMALIZES) barrier();
  if (PREFETCH) start_output();
  uint first = 0;
  [[dont_unroll]] do {
    stage(first);
    barrier();
    take_turns(first, min(first + TILE_K, depth));
    first += TILE_K;
    if (PREFETCH && first < depth) fetch_unit(thread / UNITS, first / UNIT + thread % UNITS);
    barrier();
  } while (first < depth);
  if (!PREFETCH) fetch_outlet();
  if (!PREFETCH) start_output();
  if (own.exists) finish(results_of(totals_of(own.row), totals_of(SUM_ROWS - 1)));
}
