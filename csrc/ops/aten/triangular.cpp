// torch.linalg.solve_triangular on the device. Larger matrices are halved until they are small.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/checks.h"
#include "ops/sliced_dispatch.h"
#include "shaders/linalg/substitute.comp"

namespace gpuops::ops::linalg {
namespace {

namespace shader = shaders::linalg;

constexpr int64_t kSmall = 64;

// In place of b. Both are [matrix, row, column].
void solve(const Tensor& a, const Tensor& b, bool upper, bool unit_diagonal) {
  const int64_t size = a.size(1);
  if (size > kSmall) {
    const auto first = [&](const Tensor& t, int64_t d) { return t.chunk(2, d)[upper ? 1 : 0]; };
    const auto second = [&](const Tensor& t, int64_t d) { return t.chunk(2, d)[upper ? 0 : 1]; };
    solve(first(first(a, 1), 2), first(b, 1), upper, unit_diagonal);
    second(b, 1).sub_(first(second(a, 1), 2).bmm(first(b, 1)));
    solve(second(second(a, 1), 2), second(b, 1), upper, unit_diagonal);
    return;
  }
  runtime::Launch launch(b.device());
  const auto kernel = shader::substitute({.THREADS = workgroup_size(launch.device(), 64),
                                          .UPPER = upper,
                                          .UNIT_DIAGONAL = unit_diagonal});
  dispatch_sliced(launch, kernel,
                  {.a = launch.dense(runtime::read(a)),
                   .b = launch.dense(runtime::update(b)),
                   .matrices = u32(b.size(0)),
                   .size = u32(size),
                   .columns = u32(b.size(2))},
                  ceil_div(b.size(0) * b.size(2), kernel.THREADS), size * size * kernel.THREADS);
  launch.finish();
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper, bool left,
                        bool unit_diagonal) {
  device::decline_if(a.dim() < 2 || b.dim() < 2 || a.dtype() != at::kFloat ||
                     b.dtype() != at::kFloat || a.size(-1) != a.size(-2) ||
                     a.size(-1) != b.size(left ? -2 : -1));
  if (!left) return solve_triangular(a.mT(), b.mT(), !upper, true, unit_diagonal).mT();
  const int64_t size = a.size(-1);
  auto sizes =
      at::infer_size_dimvector(a.sizes().slice(0, a.dim() - 2), b.sizes().slice(0, b.dim() - 2));
  const int64_t matrices = c10::multiply_integers(sizes);
  device::decline_if(matrices * b.size(-1) > kMaxDimension / 4);
  sizes.append({size, size});
  const Tensor all = a.expand(sizes).reshape({matrices, size, size});
  // By columns, as torch has it.
  sizes[sizes.size() - 2] = b.size(-1);
  Tensor x = at::empty(sizes, b.options()).mT().copy_(b);
  if (x.numel() > 0) solve(all, x.view({matrices, size, -1}), upper, unit_diagonal);
  return x;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("linalg_solve_triangular", &solve_triangular);
  m.derive("linalg_solve_triangular", {"linalg_solve_triangular.out"});
}

}  // namespace gpuops::ops::linalg
