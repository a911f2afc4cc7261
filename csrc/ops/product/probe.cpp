// Runs the matrix product's inner loop alone. See shaders/product/matrix_probe.comp.
#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/product/plan.h"
#include "ops/registration.h"
#include "runtime/devices.h"

namespace gpuops::ops::product {
namespace {

// Of the corners of `a` and `b` that one step of the device's tile takes. It also gives how deep a
// product each of the steps has added, and the depth of a step. Without matrices, both are 0.
std::tuple<Tensor, int64_t, int64_t> probe(const Tensor& a, const Tensor& b, int64_t groups,
                                           int64_t steps, bool loads) {
  const Checker check("_matrix_probe", "a", a);
  check.floating("a", a);
  check.dtype("b", b, a.scalar_type());
  check.shape("a", a, {256, 256});
  check.shape("b", b, {256, 256});
  const Shape shape{.type = float_type(a), .m = 4096, .n = 4096, .k = 4096};
  Kernel kernel = plan(runtime::device_info(a.device()), shape).kernel;
  if (!uses_matrices(kernel) || kernel.SCALED) return {at::empty({0, 0}, a.options()), 0, 0};
  kernel.shader = shader::matrix_probe.name;
  kernel.PROBES_LOADS = loads;
  Tensor result = at::empty({kernel.TILE_M, kernel.TILE_N}, a.options().dtype(at::kFloat));
  runtime::Launch launch(a.device());
  launch.dispatch(kernel,
                  {.a = launch.dense(runtime::read(a).narrow(1, 0, kernel.TILE_K)),
                   .b = launch.dense(runtime::read(b).narrow(1, 0, kernel.TILE_K)),
                   .result = launch.dense(runtime::write(result)),
                   .k = u32(steps)},
                  groups);
  launch.finish();
  return {result, loads ? u32(kernel.TILE_K) : u32(kernel.SHAPE_K), kernel.TILE_K};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_matrix_probe(Tensor a, Tensor b, int groups, int steps, bool loads) -> (Tensor, int, int)");
  m.impl("_matrix_probe", c10::kPrivateUse1, &probe);
}

}  // namespace gpuops::ops::product
