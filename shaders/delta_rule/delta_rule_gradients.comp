// Turns what the sweeps leave into the inputs' gradients. See delta_rule.glsl.
//
// OF_VALUE_HEADS gives dv, dbeta and dg, with a workgroup for each chunk of a head. The next
// token's dg is this one's plus dv v' - dq q'. That sum cancels, so it starts anew in each chunk.
//
// OF_KEY_HEADS gives dq and dk, summed over a group and taken back through the normalizing, with a
// team for each head of a token.
#include "delta_rule.glsl"

#define FOR_OWN_QUADS(quad, dim) \
  [[dont_unroll]] for (uint quad = lane; 4 * quad < dim; quad += LANES)

shared float changes[CHUNK];

void store_gate(uint type, Heads heads, uint token, float x) {
  store_item(type, value_row(heads, token), bits_of(type, x));
}

// Returns the change of dg.
float take_value_head(uint token, bool stores) {
  float beta = beta_of(token);
  float q_factor = factors_of(token).x;
  vec2 sums = vec2(0);
  FOR_OWN_QUADS(quad, V_DIM) {
    vec4 du = load_quad(FLOAT32, value_row(p.problem.work.of_updates, token), quad, V_DIM);
    vec4 r = load_quad(FLOAT32, value_row(p.problem.work.residuals, token), quad, V_DIM);
    vec4 v = load_quad(TYPE, value_row(p.problem.inputs.v, token), quad, V_DIM);
    sums += vec2(dot(du, r), dot(beta * du, v));
    if (stores) store_quad(value_row(p.problem.gradients.v, token), quad, 4, beta * du);
  }
  FOR_OWN_QUADS(quad, K_DIM) {
    sums.y -= dot(load_quad(FLOAT32, value_row(p.problem.work.of_queries, token), quad, K_DIM),
                  q_factor * load_quad(TYPE, key_row(p.problem.inputs.q, token), quad, K_DIM));
  }
  sums = team_sum(sums);
  if (stores && lane == 0) store_gate(BETA_TYPE, p.problem.gradients.beta, token, sums.x);
  return sums.y;
}

void take_chunk(uint chunk) {
  uint count = min(CHUNK, p.tokens - chunk * CHUNK);
  [[dont_unroll]] for (uint first = 0; first < count; first += TEAMS) {
    uint t = first + team;
    float change = take_value_head(chunk * CHUNK + min(t, count - 1), t < count);
    if (t < count && lane == 0) changes[t] = change;
  }
  float first_decay = 0;
  FOR_OWN_QUADS(quad, K_DIM) {
    first_decay +=
        sum_of(load_quad(FLOAT32, value_row(p.problem.work.first_decays, chunk), quad, K_DIM));
  }
  first_decay = team_sum(first_decay);
  barrier();
  for (uint t = gl_LocalInvocationIndex; t < count; t += THREADS) {
    float dg = first_decay;
    for (uint earlier = 0; earlier < t; ++earlier) dg += changes[earlier];
    store_gate(G_TYPE, p.problem.gradients.g, chunk * CHUNK + t, dg);
  }
}

vec4 group_sum(Heads heads, uint token, uint quad) {
  vec4 sum = vec4(0);
  for (uint member = 0; member < p.group; ++member)
    sum += load_quad(FLOAT32, row_of(heads, sequence, v_head + member, token), quad, K_DIM);
  return sum;
}

void take_key_head(Heads source, Heads parts, Heads gradient, uint token, float scale,
                   bool stores) {
  Address row = key_row(source, token);
  vec2 sums = vec2(0);
  FOR_OWN_QUADS(quad, (NORMALIZES ? K_DIM : 0)) {
    vec4 x = load_quad(TYPE, row, quad, K_DIM);
    sums += vec2(dot(x, x), dot(x, group_sum(parts, token, quad)));
  }
  sums = team_sum(sums);
  float factor = normalizers(sums.xx).x;
  FOR_OWN_QUADS(quad, K_DIM) {
    vec4 sum = group_sum(parts, token, quad);
    if (NORMALIZES) sum -= load_quad(TYPE, row, quad, K_DIM) * factor * (factor * sums.y);
    if (stores) store_quad(key_row(gradient, token), quad, 4, sum * (factor * scale));
  }
}

void main() {
  find_team();
  if (PASS == OF_VALUE_HEADS) {
    uint chunks = ceil_div(p.tokens, CHUNK);
    v_head = group_index() / chunks % p.v_heads;
    sequence = group_index() / chunks / p.v_heads;
    if (sequence < p.sequences) take_chunk(group_index() % chunks);
    return;
  }
  uint heads = p.v_heads / p.group;
  uint rows = p.sequences * p.tokens * heads;
  uint row = group_index() * TEAMS + team;
  bool stores = row < rows;
  row = min(row, rows - 1);
  uint token = row / heads % p.tokens;
  v_head = row % heads * p.group;
  sequence = row / heads / p.tokens;
  take_key_head(p.problem.inputs.q, p.problem.work.of_queries, p.problem.gradients.q, token,
                p.scale, stores);
  take_key_head(p.problem.inputs.k, p.problem.work.of_keys, p.problem.gradients.k, token, 1,
                stores);
}
