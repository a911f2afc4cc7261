// What every kernel starts with: the workgroup, and memory by device address.
//
// Some kernels nearly fill NVIDIA's registers, where even unused code in a shared file can make
// them spill. Run the benchmarks after changing anything in this folder.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_shuffle : require

// SignedZeroInfNanPreserve for 32-bit floats. Without it the compiler may assume there is no NaN.
spirv_execution_mode(capabilities = [4466], 4461, 32);

#define Address uint64_t
#define FOR(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)

layout(buffer_reference, buffer_reference_align = 1) buffer Byte {
  uint8_t value;
};
layout(buffer_reference, buffer_reference_align = 2) buffer Short {
  uint16_t value;
};
layout(buffer_reference, buffer_reference_align = 4) buffer Word {
  uint value;
};
layout(buffer_reference, buffer_reference_align = 4) buffer Float {
  float value;
};
layout(buffer_reference, buffer_reference_align = 8) buffer Long {
  int64_t value;
};
layout(buffer_reference, buffer_reference_align = 8) buffer Pair {
  uvec2 value;
};
layout(buffer_reference, buffer_reference_align = 16) buffer Vector {
  uvec4 value;
};

Address at(Address base, uint index, uint item_bytes) {
  return base + uint64_t(index) * item_bytes;
}

// An axis holds 65,535 workgroups, so the grid is folded, and may end with surplus ones.
uint group_index() {
  return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}

// A thread's number in its workgroup. Shuffles need neighbours to share a subgroup, which the local
// index does not promise.
#define THREAD_INDEX(shuffles) \
  (shuffles ? gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID : gl_LocalInvocationIndex)

uint ceil_div(uint value, uint divisor) {
  return (value + divisor - 1) / divisor;
}

int64_t load_index(Address base, uint index, uint item_bytes) {
  if (item_bytes == 8) return Long(at(base, index, 8)).value;
  return int64_t(int(Word(at(base, index, 4)).value));
}

// The float at `optional`, or `otherwise` if that is 0. Lavapipe loads from a uniform address even
// in a branch that no lane takes, so the load goes to some `valid` word instead of being skipped.
float load_optional(Address optional, Address valid, float otherwise) {
  float value = Float(optional != 0 ? optional : valid).value;
  return optional != 0 ? value : otherwise;
}

// Up to 16 `bytes` at any even address, then arbitrary ones. It reads no aligned vector that holds
// none of them. A branch here would make each load wait for the one before.
uvec4 load_unaligned(Address address, uint bytes) {
  // Not a 64-bit AND, which crashes lavapipe at 16 lanes.
  uint skew = uint(address) & 15u;
  uvec4 low = Vector(address - skew).value;
  uvec4 high = Vector(address - skew + (skew + bytes > 16 ? 16 : 0)).value;
  low = mix(low, uvec4(low.zw, high.xy), bvec4(skew & 8u));
  high.xy = mix(high.xy, high.zw, bvec2(skew & 8u));
  low = mix(low, uvec4(low.yzw, high.x), bvec4(skew & 4u));
  high.x = mix(high.x, high.y, bool(skew & 4u));
  return mix(low, low >> 16 | uvec4(low.yzw, high.x) << 16, bvec4(skew & 2u));
}

// Bit copies of 1, 2, 4, 8 or 16 bytes. Narrow stores are real ones: changing part of a word
// would race with the thread that writes the rest.
uvec4 load_unit(Address address, uint bytes) {
  if (bytes == 16) return Vector(address).value;
  if (bytes == 8) return uvec4(Pair(address).value, 0, 0);
  if (bytes == 4) return uvec4(Word(address).value);
  if (bytes == 2) return uvec4(uint(Short(address).value));
  return uvec4(uint(Byte(address).value));
}

void store_unit(Address address, uint bytes, uvec4 bits) {
  if (bytes == 16) Vector(address).value = bits;
  if (bytes == 8) Pair(address).value = bits.xy;
  if (bytes == 4) Word(address).value = bits.x;
  if (bytes == 2) Short(address).value = uint16_t(bits.x);
  if (bytes == 1) Byte(address).value = uint8_t(bits.x);
}
