// Takes the state, or its gradient, through some tokens. See delta_rule.glsl.
//
//   PASS               holds           over                        gives
//   FORWARD            columns of S    all tokens                  o
//   RESIDUALS          columns of S    all tokens                  r, and S before each chunk
//   UPDATE_GRADIENTS   columns of dS   all tokens, last to first   du, and dS after each chunk
//   READ_GRADIENTS     rows of S       a chunk                     dq, and -S' dv' of dk
//   WRITE_GRADIENTS    rows of dS      a chunk, last to first      the rest of dk
//
// A team holds LINES of those lines. The tokens pass through shared memory, a step of one for each
// team at a time. Grid: [sequence, head of the values, chunk if by rows, WIDTH lines].
#include "delta_rule.glsl"

const bool BY_ROWS = PASS >= READ_GRADIENTS;
const bool REVERSED = PASS == UPDATE_GRADIENTS || PASS == WRITE_GRADIENTS;
const uint LENGTH = BY_ROWS ? V_DIM : K_DIM;
const uint ALL_LINES = BY_ROWS ? K_DIM : V_DIM;
const uint QUADS = (LENGTH + 4 * LANES - 1) / (4 * LANES);
const uint WIDTH = TEAMS * LINES;
const uint TURNS = (WIDTH + LANES - 1) / LANES;

// A token's vectors. By columns they are q, k and k. By rows they are do, and dv and u in the order
// that the pass needs them.
const uint READ = 0;
const uint PROBED = 1;
const uint WRITTEN = BY_ROWS ? 2 : 1;

shared vec4 vectors[(WRITTEN + 1) * TEAMS * QUADS * LANES];
shared vec2 gates[TEAMS];          // a and beta
shared vec2 given[TEAMS * WIDTH];  // for each line: v or do, or by rows q and k
shared vec2 found[TEAMS * WIDTH];  // its products with the probed and the read vector

uint first_line;
vec4 state[LINES * QUADS];

uint place_of(uint vector, uint step_token, uint quad) {
  return ((vector * TEAMS + step_token) * QUADS + quad) * LANES + lane;
}

// Where an element of `state` lies in a whole one, or -1 if that has no such element.
int state_index(uint i) {
  uint line = first_line + team * LINES + i / (4 * QUADS);
  uint item = (i / 4 % QUADS * LANES + lane) * 4 + i % 4;
  uint index = BY_ROWS ? line * V_DIM + item : item * V_DIM + line;
  return line < ALL_LINES && item < LENGTH ? int(index) : -1;
}

vec4 load_state_quad(Address whole, uint quad) {
  vec4 x;
  FOR(i, 4) {
    int index = whole != 0 ? state_index(4 * quad + i) : -1;
    x[i] = load_optional(index >= 0 ? whole + 4 * index : 0, Address(p.problem), 0);
  }
  return x;
}

void store_state(Address whole) {
  FOR(i, 4 * LINES * QUADS) {
    if (state_index(i) >= 0) Float(whole + 4 * state_index(i)).value = state[i / 4][i % 4];
  }
}

// Here and below, glslc 2023 cannot compile a choice between the structures themselves.
Address chunk_state(uint token) {
  return REVERSED ? value_row(p.problem.work.of_states, token / CHUNK)
                  : value_row(p.problem.work.states, token / CHUNK);
}

Address own_state(Address states) {
  return states != 0 ? at(states, sequence * p.v_heads + v_head, 4 * K_DIM * V_DIM) : 0;
}

void stage_keys(uint token) {
  Address q_row = key_row(p.problem.inputs.q, token);
  Address k_row = key_row(p.problem.inputs.k, token);
  vec4 q[QUADS], k[QUADS];
  vec2 squares = vec2(0);
  FOR(j, QUADS) {
    q[j] = load_quad(TYPE, q_row, j * LANES + lane, K_DIM);
    k[j] = load_quad(TYPE, k_row, j * LANES + lane, K_DIM);
    squares += vec2(dot(q[j], q[j]), dot(k[j], k[j]));
  }
  vec2 factors = normalizers(NORMALIZES ? team_sum(squares) : squares) * vec2(p.scale, 1);
  FOR(j, QUADS) {
    vectors[place_of(READ, team, j)] = q[j] * factors.x;
    vectors[place_of(PROBED, team, j)] = k[j] * factors.y;
  }
  if (PASS == RESIDUALS && first_line == 0 && lane == 0)
    Pair(value_row(p.problem.work.factors, token)).value = floatBitsToUint(factors);
}

void stage_updates(uint token, float beta) {
  FOR(j, QUADS) {
    uint quad = j * LANES + lane;
    vectors[place_of(READ, team, j)] =
        load_quad(TYPE, value_row(p.problem.result, token), quad, V_DIM);
    vectors[place_of(REVERSED ? PROBED : WRITTEN, team, j)] =
        beta * load_quad(FLOAT32, value_row(p.problem.work.residuals, token), quad, V_DIM);
    vectors[place_of(REVERSED ? WRITTEN : PROBED, team, j)] =
        beta * load_quad(FLOAT32, value_row(p.problem.work.of_updates, token), quad, V_DIM);
  }
}

vec2 given_for(uint token, uint line) {
  if (!BY_ROWS) {
    Address row =
        REVERSED ? value_row(p.problem.result, token) : value_row(p.problem.inputs.v, token);
    return vec2(load_float(TYPE, row, line));
  }
  return factors_of(token) * vec2(load_float(TYPE, key_row(p.problem.inputs.q, token), line),
                                  load_float(TYPE, key_row(p.problem.inputs.k, token), line));
}

void stage(uint token) {
  float beta = beta_of(token);
  float decay = exp2(LOG2_E * load_float(G_TYPE, value_row(p.problem.inputs.g, token), 0));
  FOR(turn, TURNS) {
    uint own = turn * LANES + lane;
    vec2 x = given_for(token, min(first_line + own, ALL_LINES - 1));
    if (own < WIDTH) given[team * WIDTH + own] = first_line + own < ALL_LINES ? x : vec2(0);
  }
  if (BY_ROWS) {
    stage_updates(token, beta);
  } else {
    stage_keys(token);
  }
  if (lane == 0) gates[team] = vec2(decay, beta);
}

void add_vector(uint vector, uint t, float factors[LINES], float decay) {
  FOR(j, QUADS) {
    vec4 x = vectors[place_of(vector, t, j)];
    FOR(l, LINES) state[l * QUADS + j] = fma(vec4(factors[l]), x, state[l * QUADS + j] * decay);
  }
}

void multiply(uint vector, uint t, out float products[LINES]) {
  vec2 sums[LINES];
  FOR(l, LINES) sums[l] = vec2(0);
  FOR(j, QUADS) {
    vec4 x = vectors[place_of(vector, t, j)];
    FOR(l, LINES) {
      sums[l] = fma(state[l * QUADS + j].xy, x.xy, fma(state[l * QUADS + j].zw, x.zw, sums[l]));
    }
  }
  FOR(l, LINES) products[l] = team_sum(sums[l].x + sums[l].y);
}

void take_token(uint t) {
  float decay = gates[t].x;
  float beta = gates[t].y;
  uint own = t * WIDTH + team * LINES;
  float factors[LINES], probed[LINES], read[LINES];
  FOR(l, LINES) factors[l] = given[own + l].x;
  if (REVERSED) add_vector(READ, t, factors, 1);
  multiply(PROBED, t, probed);
  FOR(l, LINES) {
    if (!REVERSED) probed[l] = (BY_ROWS ? 0 : factors[l]) - decay * probed[l];
    factors[l] = (BY_ROWS ? given[own + l].y : beta * probed[l]) * (REVERSED ? -decay : 1);
    read[l] = 0;
  }
  add_vector(WRITTEN, t, factors, decay);
  if (PASS == FORWARD || PASS == READ_GRADIENTS) multiply(READ, t, read);
  FOR(l, LINES) {
    if (lane == 0) found[own + l] = vec2(probed[l], read[l]);
  }
}

void store_found(uint token, uint line, vec2 x) {
  if (PASS == FORWARD) {
    if (p.problem.result.address != 0) store_float(value_row(p.problem.result, token), line, x.y);
    return;
  }
  Address row = BY_ROWS    ? value_row(p.problem.work.of_keys, token)
                : REVERSED ? value_row(p.problem.work.of_updates, token)
                           : value_row(p.problem.work.residuals, token);
  Float to = Float(row + 4 * line);
  to.value = PASS == WRITE_GRADIENTS ? to.value + x.x : x.x;
  if (PASS == READ_GRADIENTS)
    Float(value_row(p.problem.work.of_queries, token) + 4 * line).value = x.y;
}

void take_step(uint first, uint count) {
  stage(first + min(team, count - 1));
  barrier();
  [[dont_unroll]] for (uint t = 0; t < count; ++t)
    take_token(REVERSED ? count - 1 - t : t);
  barrier();
  FOR(turn, TURNS) {
    uint own = turn * LANES + lane;
    // Lines up to the end of a quad hold zeros, which later passes read.
    if (team < count && own < WIDTH && first_line + own < (ALL_LINES + 3) / 4 * 4)
      store_found(first + team, first_line + own, found[team * WIDTH + own]);
  }
}

vec4 load_chunk_quad(uint chunk, uint quad) {
  Address whole = value_row(p.problem.work.states, chunk);
  // An address for each element would spill.
  if (FEW_REGISTERS && V_DIM % 4 == 0) {
    uint line = min(first_line + team * LINES + quad / QUADS, K_DIM - 1);
    return load_quad(FLOAT32, at(whole, line, 4 * V_DIM), quad % QUADS * LANES + lane, V_DIM);
  }
  return load_state_quad(whole, quad);
}

void store_first_decay(uint chunk) {
  FOR(l, LINES) {
    float sum = 0;
    FOR(j, QUADS) {
      uint quad = l * QUADS + j;
      sum += dot(state[quad], load_chunk_quad(chunk, quad));
    }
    sum = team_sum(sum);
    uint line = first_line + team * LINES + l;
    if (lane == 0 && line < (K_DIM + 3) / 4 * 4)
      Float(value_row(p.problem.work.first_decays, chunk) + 4 * line).value = sum;
  }
}

void main() {
  const uint BLOCKS = ((ALL_LINES + 3) / 4 * 4 + WIDTH - 1) / WIDTH;
  uint chunks = BY_ROWS ? ceil_div(p.tokens, CHUNK) : 1;
  uint index = group_index() / BLOCKS;
  first_line = group_index() % BLOCKS * WIDTH;
  v_head = index / chunks % p.v_heads;
  sequence = index / chunks / p.v_heads;
  if (sequence >= p.sequences) return;
  find_team();

  uint start = index % chunks * CHUNK;
  uint end = BY_ROWS ? min(start + CHUNK, p.tokens) : p.tokens;
  Address first_state = BY_ROWS ? chunk_state(start) : own_state(p.first_state);
  FOR(quad, LINES * QUADS) state[quad] = load_state_quad(first_state, quad);
  uint steps = ceil_div(end - start, TEAMS);
  [[dont_unroll]] for (uint step = 0; step < steps; ++step) {
    uint first = start + (REVERSED ? steps - 1 - step : step) * TEAMS;
    bool enters_chunk = step == 0 || (REVERSED ? first + TEAMS : first) % CHUNK == 0;
    if (!BY_ROWS && PASS != FORWARD && enters_chunk) store_state(chunk_state(first));
    take_step(first, min(TEAMS, end - first));
  }
  if (PASS == WRITE_GRADIENTS) store_first_decay(start / CHUNK);
  if (!BY_ROWS && p.last_state != 0) store_state(own_state(p.last_state));
}
