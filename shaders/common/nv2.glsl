// NVIDIA's workgroup-wide cooperative matrices. `Element` is the 16-bit type that TYPE names, if it
// names one.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require

layout(buffer_reference, buffer_reference_align = 16) buffer Elements {
  Element values[];
};
layout(buffer_reference, buffer_reference_align = 16) buffer Floats {
  float values[];
};

#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, use>

float rounded_element(const in uint row, const in uint column, const in float x) {
  return TYPE == BFLOAT16 ? uintBitsToFloat(round_to_bfloat16(x) & 0xFFFF0000u) : x;
}

// There is no bfloat16 accumulator, so the sums leave as a left operand. That conversion need not
// round to nearest, so they are rounded first.
#define STORE_ROUNDED(sums, rows, columns, address, layout)            \
  {                                                                    \
    coopMatPerElementNV(sums, sums, rounded_element);                  \
    Matrix(Element, rows, columns, gl_MatrixUseA) narrow =             \
        Matrix(Element, rows, columns, gl_MatrixUseA)(sums);           \
    coopMatStoreTensorNV(narrow, Elements(address).values, 0, layout); \
  }
