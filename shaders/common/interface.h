// Lets C++ and GLSL read one declaration of a kernel's interface. Structures may hold Address,
// uint, int, float, 64-bit integers, arrays and each other, which both languages lay out alike.
#ifndef GPUOPS_SHADERS_INTERFACE_H
#define GPUOPS_SHADERS_INTERFACE_H

// clang-format off
#ifdef __cplusplus
#include "vulkan/queue/kernel.h"
namespace gpuops::shaders::common { using uint = uint32_t; using Address = uint64_t; }
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names to declare
#define BEGIN_FAMILY(name) namespace gpuops::shaders::name { using namespace common
#define END_FAMILY }
#define BEGIN_CONSTANTS struct Constants { COMMON_CONSTANTS
#define CONSTANT(id, type, name, otherwise) vulkan::Constant<id, type> name = otherwise
#define END_CONSTANTS }
#define IN_MEMORY(alignment, name) struct name
#define ADDRESS_OF(name) Address
#define READ_ONLY
#define SIZE_OF(name, constant, bytes) constexpr uint constant = bytes; static_assert(sizeof(name) == (bytes))
// Host code gets a kernel by calling `name(constants, variant)`.
#define SHADER(name, Parameters) constexpr vulkan::Shader<Parameters, Constants> name{#name}
// NOLINTEND(bugprone-macro-parentheses)
#else
#include "base.glsl"
#define BEGIN_FAMILY(name)
#define END_FAMILY
#define BEGIN_CONSTANTS layout(local_size_x_id = 0) in; COMMON_CONSTANTS
#define CONSTANT(id, type, name, otherwise) layout(constant_id = id) const type name = otherwise
#define END_CONSTANTS
#define IN_MEMORY(alignment, name) layout(buffer_reference, buffer_reference_align = alignment) buffer name
#define ADDRESS_OF(name) name
#define READ_ONLY readonly
#define SIZE_OF(name, constant, bytes) const uint constant = bytes
#define SHADER(name, Parameters) void name##_takes(Parameters given) {}
// Declares `p`. It does not compile unless SHADER gave this shader these parameters.
#define PUSH_CONSTANTS(Parameters) layout(push_constant) uniform PushConstants { Parameters p; }; \
  void check_parameters(Parameters given) { THIS_SHADER_TAKES(given); }
#endif

// The workgroup size, the floating type, and three traits of the driver, which Launch sets.
#define COMMON_CONSTANTS CONSTANT(0, uint, THREADS, 1); CONSTANT(1, uint, TYPE, FLOAT32); \
  CONSTANT(2, bool, TRUSTED_ROUNDING, false); CONSTANT(38, bool, FLUSHES_HALVES, false); \
  CONSTANT(39, bool, COSTLY_PRECISE, false)
// clang-format on

BEGIN_FAMILY(common);

const uint FLOAT32 = 0;
const uint FLOAT16 = 1;
const uint BFLOAT16 = 2;
const uint ABSENT = 3;
const uint INT8 = 4;

// Contiguous rows in evenly spaced runs, such as logits[:, :-1]. Strides are in bytes.
struct Rows {
  Address address;
  uint64_t run_stride;
  uint64_t row_stride;
  uint run_length;
  uint first;
};

// An index that was out of range, for the host to raise.
IN_MEMORY(8, Fault) {
  int64_t index;
  int64_t limit;
  uint raised;
};

END_FAMILY;
#endif
