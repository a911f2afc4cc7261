// The KHR matrices of attention's kernels.
#define MatrixA coopmat<Element, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<Element, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
