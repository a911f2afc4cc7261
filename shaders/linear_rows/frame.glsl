// A few rows of `a` times the transpose of a weight, whose time is that of reading the weight.
//
// A workgroup stages TILE_K items of its rows in shared memory, in the form that its arithmetic
// wants. A team of LANES threads then takes two pairs of columns in each of its turns, and each
// thread a run of those four in each step. The next step's runs are on their way meanwhile. The
// order of a sum depends on LANES and TILE_K alone.
//
// The includer has inputs.glsl and outputs.glsl, and defines `Sum`, `Sums`, `sums[SUM_ROWS]` and:
//   void start()                    comes before a barrier
//   void stage(uint start)          may have barriers
//   void multiply(Run[4], uint run) adds to `sums` the products with that staged run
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
void fetch(uint turn, uint k) {
  k = min(k, (depth - 1) / RUN * RUN);
  uint choice = SUMS_CHOICES ? k / p.k : 0;
  k -= choice * p.k;
  uint first =
      CHOICES > 0 ? expert_row(SUMS_CHOICES ? first_row * CHOICES + choice : first_row) : 0;
  uint pair = first_pair + 2 * (turn * TEAMS + thread / LANES);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    Part part = parts[i % 2];
    uint row = first + part.first_row + min(column_of(pair + i / 2, i % 2), part.n - 1);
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

void take_turn(uint turn, uint start, uint end) {
  uint own_k = thread % LANES * RUN;
  [[unroll]] for (uint row = 0; row < SUM_ROWS; ++row)
    sums[row] = Sums(0);
  [[dont_unroll]] for (uint k = start; k < end; k += STEP) {
    Run runs[4] = next;
    uvec2 coming = k + STEP < end       ? uvec2(turn, k + STEP)
                   : turn + 1 < p.turns ? uvec2(turn + 1, start)
                                        : uvec2(0, end);
    if (coming.y < depth) fetch(coming.x, coming.y + own_k);
    if (k + own_k < depth) multiply(runs, (k + own_k - start) / RUN);
  }
  add_up(turn, start == 0);
}

Sums totals_of(uint row) {
  Sums totals = Sums(0);
  [[unroll]] for (uint i = 0; i < 2 * SUBTEAMS; ++i)
    totals[i % 2] += partial[(row * SUBTEAMS + i / 2) * LINE + 2 * own.pair + i % 2];
  return totals;
}

void main() {
  if (!find_tile()) return;
  fetch(0, thread % LANES * RUN);
  if (NORMALIZES) start_norm(thread % UNITS);
  start_output();
  start();
  [[dont_unroll]] for (uint first = 0; first < depth; first += TILE_K) {
    barrier();
    stage(first);
    barrier();
    [[dont_unroll]] for (uint turn = 0; turn < p.turns; ++turn)
      take_turn(turn, first, min(first + TILE_K, depth));
  }
  barrier();
  if (own.exists) finish(results_of(totals_of(own.row), totals_of(SUM_ROWS - 1)));
}
