// The interface of the optimizers' kernels. See table.glsl.
#ifndef GPUOPS_SHADERS_OPTIM_H
#define GPUOPS_SHADERS_OPTIM_H
#include "../common/interface.h"

BEGIN_FAMILY(optim);

// The operations of foreach.comp, on x, y and z. An operand that has no list is the scalar s.
const uint ADD = 0;  // x + alpha y
const uint MULTIPLY = 1;
const uint DIVIDE = 2;
const uint MAXIMUM = 3;
const uint MINIMUM = 4;
const uint LERP = 5;     // from x to y by z
const uint ADDCMUL = 6;  // x + s y z
const uint ADDCDIV = 7;  // x + s y / z
const uint SQRT = 8;
const uint NEGATE = 9;
const uint ABSOLUTE = 10;
const uint RECIPROCAL = 11;
const uint ZERO = 12;
const uint COPY = 13;     // y
const uint UNSCALE = 14;  // x s, and sets the flag unless x is finite
// Of fused_step.comp.
const uint ADAM = 15;
const uint SGD = 16;
// Of foreach_norm.comp.
const uint NORM_1 = 17;
const uint NORM_2 = 18;
const uint NORM_INFINITY = 19;

// The slots of foreach.comp and foreach_norm.comp. The inputs follow each other.
const uint RESULT = 0;
const uint FIRST_INPUT = 1;
// Of fused_step.comp, in the order of torch's arguments.
const uint PARAMETER = 0;
const uint GRADIENT = 1;
const uint MOMENTUM = 2;
const uint VARIANCE = 3;
const uint MOST_VARIANCE = 4;
const uint STEP = 5;  // one float32

const uint SLOTS = 6;
const uint THREAD_VECTORS = 4;

BEGIN_CONSTANTS;
CONSTANT(3, uint, OPERATION, ADD);
CONSTANT(4, uint, READS, 0);  // a bit for each slot
CONSTANT(5, uint, WRITES, 0);
CONSTANT(6, uint, SCALAR_TYPE, ABSENT);  // of a scalar on the device
END_CONSTANTS;

// The tensors at one index of an op's lists. Their elements have no gaps, and one order.
IN_MEMORY(16, Entry) {
  Address slots[SLOTS];
  uint64_t count;
  uint first_group;
  float scalar;
};
SIZE_OF(Entry, ENTRY_BYTES, 64);

// Workgroups are numbered over all the entries, and a dispatch runs some of them.
struct Table {
  Address entries;
  uint size;
  uint first_group;
  uint end_group;
  uint unused;
};

struct ForeachParameters {
  Table table;
  Address scalar;  // replaces the entries' own
  Address flag;    // float32
  float alpha;
};
SHADER(foreach, ForeachParameters);

struct NormParameters {
  Table table;
  Address partials;  // a float32 for each workgroup of foreach_norm
};
SHADER(foreach_norm, NormParameters);
SHADER(foreach_norm_merge, NormParameters);

// Each address is that of one float32, or 0.
struct StepParameters {
  Table table;
  Address rate_tensor;  // replaces `rate`
  Address gradient_scale;
  Address found_infinity;
  float rate;
  float sign;             // -1 to maximize
  float gradient_decay;   // weight decay that is added to the gradient
  float parameter_decay;  // and that shrinks the parameter
  float momentum_share;   // of the gradient in the new momentum
  // ADAM
  float beta2;
  float variance_share;
  float log_beta1;
  float log_beta2;
  float epsilon;
  // SGD
  float momentum;
  uint nesterov;
  uint first_step;
};
SHADER(fused_step, StepParameters);

struct ScaleParameters {
  Address scale;           // float32
  Address good_steps;      // int32
  Address found_infinity;  // float32
  float growth;
  float backoff;
  int interval;
};
SHADER(update_loss_scale, ScaleParameters);

END_FAMILY;
#endif
