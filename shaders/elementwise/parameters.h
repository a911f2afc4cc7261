// The interface of the elementwise kernels. See map.glsl.
#include "../common/types.h"

BEGIN_FAMILY(elementwise);

// clang-format off
// For integers and reals.
const uint COPY = 0, ADD = 1, SUB = 2, RSUB = 3, MUL = 4, DIV_TRUNC = 5, DIV_FLOOR = 6,
           REMAINDER = 7, FMOD = 8, POW = 9, SMALL_POW = 10, NEG = 11, ABS = 12,
           SIGN = 13, SIGNBIT = 14, MAXIMUM = 15, MINIMUM = 16, FMAX = 17, FMIN = 18,
           CLAMP = 19, WHERE = 20, EQ = 21, NE = 22, LT = 23, LE = 24, GT = 25, GE = 26,
           LOGICAL_AND = 27, LOGICAL_OR = 28, LOGICAL_XOR = 29, LOGICAL_NOT = 30,
           RELU = 31, THRESHOLD = 32, THRESHOLD_GRAD = 33, ADDCMUL = 34, FLOOR = 35,
           CEIL = 36, ROUND = 37, TRUNC = 38;
// For integers.
const uint AND = 39, OR = 40, XOR = 41, NOT = 42, SHIFT_LEFT = 43, SHIFT_RIGHT = 44;
// For reals.
const uint DIV = 45, ADDCDIV = 46, LERP = 47, RECIPROCAL = 48, SQRT = 49, RSQRT = 50,
           FRAC = 51, EXP = 52, EXP2 = 53, EXPM1 = 54, LOG = 55, LOG2 = 56, LOG10 = 57,
           LOG1P = 58, LOGADDEXP = 59, XLOGY = 60, SIN = 61, COS = 62, TAN = 63,
           ASIN = 64, ACOS = 65, ATAN = 66, ATAN2 = 67, SINH = 68, COSH = 69, TANH = 70,
           ASINH = 71, ACOSH = 72, ATANH = 73, ERF = 74, ERFC = 75, ERFINV = 76,
           HYPOT = 77, COPYSIGN = 78, NAN_TO_NUM = 79, IS_POSITIVE_INFINITY = 80,
           IS_NEGATIVE_INFINITY = 81;
// Activations. A gradient's first operand is the gradient of the result.
const uint SIGMOID = 82, SIGMOID_GRAD = 83, TANH_GRAD = 84, LOGIT = 85,
           LOGIT_GRAD = 86, SILU = 87, SILU_GRAD = 88, GELU = 89, GELU_GRAD = 90,
           GELU_TANH = 91, GELU_TANH_GRAD = 92, LEAKY_RELU = 93,
           LEAKY_RELU_GRAD = 94, ELU = 95, ELU_GRAD = 96, SOFTPLUS = 97,
           SOFTPLUS_GRAD = 98, MISH = 99, MISH_GRAD = 100, HARDSIGMOID = 101,
           HARDSIGMOID_GRAD = 102, HARDSWISH = 103, HARDSWISH_GRAD = 104,
           HARDTANH_GRAD = 105, HARDSHRINK = 106, SOFTSHRINK = 107,
           SHRINK_GRAD = 108, LOG_SIGMOID = 109, LOG_SIGMOID_GRAD = 110,
           SCALED_PRODUCT = 111,
           ELU_RESULT_GRAD = 112;
// clang-format on

// Operands with no memory. One holds its value in place of an address. The other's value is the
// address that it would read, which counts elements.
const uint SCALAR = 10;
const uint INDEX = 11;

BEGIN_CONSTANTS;  // TYPE is the result's
CONSTANT(3, uint, OP, COPY);
CONSTANT(4, uint, TYPE_A, ABSENT);
CONSTANT(5, uint, TYPE_B, ABSENT);
CONSTANT(6, uint, TYPE_C, ABSENT);
CONSTANT(7, uint, COMMON, FLOAT32);  // what torch would convert the tensors to first
CONSTANT(8, uint, ITEMS, 4);         // in a vector
END_CONSTANTS;

const uint MAX_DIMS = 4;
const uint OPERANDS = 4;  // the result, a, b and c

// Dimensions are innermost first.
struct Parameters {
  Address addresses[OPERANDS];
  uint64_t extra;  // two more real scalars, one integer, or where to report a division by zero
  uint strides[OPERANDS * MAX_DIMS];  // in bytes
  uint sizes[MAX_DIMS - 1];
  uint dims;
  uint vectors;  // so many threads take a vector each, and the others one element
  uint threads;
};
SHADER(map_integers, Parameters);
SHADER(map_reals, Parameters);

END_FAMILY;
