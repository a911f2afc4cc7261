// The interface of the gated delta rule's kernels. See delta_rule.glsl.
#ifndef GPUOPS_SHADERS_DELTA_RULE_H
#define GPUOPS_SHADERS_DELTA_RULE_H
#include "../common/heads.h"

BEGIN_FAMILY(delta_rule);

const uint CHUNK = 64;  // the tokens between two states that backward keeps

// What a dispatch computes, in delta_rule_sweep.comp
const uint FORWARD = 0;
const uint RESIDUALS = 1;
const uint UPDATE_GRADIENTS = 2;
const uint READ_GRADIENTS = 3;
const uint WRITE_GRADIENTS = 4;
// and in delta_rule_gradients.comp.
const uint OF_VALUE_HEADS = 5;
const uint OF_KEY_HEADS = 6;

BEGIN_CONSTANTS;
CONSTANT(3, uint, PASS, FORWARD);
CONSTANT(4, uint, K_DIM, 128);
CONSTANT(5, uint, V_DIM, 128);
CONSTANT(6, uint, G_TYPE, FLOAT32);
CONSTANT(7, uint, BETA_TYPE, FLOAT32);
CONSTANT(8, bool, NORMALIZES, false);
CONSTANT(9, uint, LANES, 8);  // the threads of a team, which lie in one full subgroup
CONSTANT(10, uint, LINES, 2);
CONSTANT(11, bool, FEW_REGISTERS, false);
END_CONSTANTS;

struct Inputs {
  Heads q;
  Heads k;
  Heads v;
  Heads g;
  Heads beta;
};

// What backward's passes leave for each other. All is float32, for each head of the values.
struct Workspace {
  Heads residuals;  // r
  Heads of_updates;
  Heads of_queries;  // after normalizing and scaling
  Heads of_keys;
  Heads factors;       // by which q and k were normalized and scaled
  Heads states;        // a row is S before a chunk
  Heads of_states;     // a row is dS after a chunk
  Heads first_decays;  // a row sums to the dg of a chunk's first token
};

READ_ONLY IN_MEMORY(8, Problem) {
  Inputs inputs;
  Heads result;  // or in backward, its gradient. FORWARD may have none
  Inputs gradients;
  Workspace work;
};

struct Parameters {
  ADDRESS_OF(Problem) problem;
  // Where a sweep by columns starts and ends: contiguous, or 0 for zeros and for nowhere.
  Address first_state;
  Address last_state;
  uint sequences;
  uint tokens;
  uint v_heads;
  uint group;  // heads of the values for each of the keys
  float scale;
};
SHADER(delta_rule_gradients, Parameters);
SHADER(delta_rule_sweep, Parameters);

END_FAMILY;
#endif
