# The shaders that are built in several variants, or that need more than every device has. Any other
# .comp file is built once, as it stands.

# A need is a condition of the device and of glslc. A build whose glslc lacks one of the extensions
# leaves out those variants, and then treats every device as if it lacked the need too.
# glslc's optimizer trails the matrix extensions, and the driver optimizes anyway.
need(cooperative_matrix EXTENSIONS GL_KHR_cooperative_matrix GL_KHR_memory_scope_semantics FLAGS -O0)
need(cooperative_matrix2 EXTENSIONS GL_NV_cooperative_matrix2 FLAGS --target-env=vulkan1.3 -DCONVERTS_MATRICES)
need(scales FLAGS -DSCALES)
need(integer_dot FLAGS -DPACKED_DOT)
need(texels16 FLAGS -DTEXELS=rgba16ui)
need(texels32 FLAGS -DTEXELS=rgba32ui)
need(float16 EXTENSIONS GL_EXT_shader_explicit_arithmetic_types_float16 FLAGS -DElement=float16_t)
need(bfloat16 EXTENSIONS GL_EXT_bfloat16 FLAGS -DElement=bfloat16_t)
need(int8 EXTENSIONS GL_EXT_shader_explicit_arithmetic_types_int8 FLAGS -DElement=int8_t)

#       shader               variant  needs
variant(attention_decode     "")
variant(attention_decode     texture16 texels16)
variant(attention_decode     texture32 texels32)
variant(attention_decode_khr float16  cooperative_matrix float16)
variant(attention_decode_khr bfloat16 cooperative_matrix bfloat16)
variant(attention_gather     "")
variant(attention_gather     texture16 texels16)
variant(attention_gather     texture32 texels32)
variant(attention_tiles_khr  float16  cooperative_matrix float16)
variant(attention_tiles_khr  bfloat16 cooperative_matrix bfloat16)
variant(attention_tiles_khr  scaled   cooperative_matrix float16 scales)
variant(attention_tiles_khr  nv2_scaled   cooperative_matrix cooperative_matrix2 float16 scales)
variant(attention_tiles_khr  nv2_float16  cooperative_matrix cooperative_matrix2 float16)
variant(attention_tiles_khr  nv2_bfloat16 cooperative_matrix cooperative_matrix2 bfloat16)
variant(int8_linear_khr      ""       cooperative_matrix int8)
variant(int8_linear_rows     "")
variant(int8_linear_rows     dot      integer_dot)
variant(int8_linear_tiles    "")
variant(int8_linear_tiles    dot      integer_dot)
variant(matmul_dots          ""       integer_dot)
variant(matmul_khr           float16  cooperative_matrix float16)
variant(matmul_khr           bfloat16 cooperative_matrix bfloat16)
variant(matrix_probe         float16  cooperative_matrix float16)
variant(matrix_probe         bfloat16 cooperative_matrix bfloat16)
variant(texture_copy         texture16 texels16)
variant(texture_copy         texture32 texels32)
