// The KHR matrices of attention's kernels.
#define MatrixA coopmat<Element, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<Element, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

// Lavapipe takes minutes to compile unrolled loops of them, so it gets a bound that it cannot
// foresee: there is always a sequence.
uint bound(uint dim) {
  return UNROLLED ? dim : dim * min(p.sequences, 1);
}
