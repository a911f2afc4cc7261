// rope and its gradient.
#include <ATen/ops/empty_strided.h>

#include "ops/autograd.h"
#include "ops/layers/rope_call.h"
#include "ops/memory/op.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::layers {
namespace {

namespace shader = shaders::rope;
using runtime::View;
using Pair = std::tuple<Tensor, Tensor>;

constexpr const char* kOp = "rope";

// The sizes of `cos`, once it is unsqueezed and has four dimensions.
c10::SymDimVector angle_sizes(const Tensor& cos, int64_t unsqueeze_dim) {
  c10::SymDimVector sizes(cos.sym_sizes());
  sizes.insert(sizes.begin() + unsqueeze_dim, 1);
  sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
  return sizes;
}

// Returns `unsqueeze_dim`, counted from the first dimension.
int64_t check(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
              int64_t unsqueeze_dim) {
  const Checker check(kOp, "q", q);
  check.floating("cos", cos);
  check.dtype("sin", sin, cos.scalar_type());
  check.shape("sin", sin, cos.sym_sizes());
  TORCH_CHECK(cos.dim() >= 1 && cos.dim() <= 3, kOp,
              ": expected cos to have 1 to 3 dimensions, such as [batch, seq, dim], got ",
              cos.sym_sizes());
  const int64_t dim = unsqueeze_dim < 0 ? unsqueeze_dim + cos.dim() + 1 : unsqueeze_dim;
  TORCH_CHECK(dim >= 0 && dim < cos.dim(), kOp,
              ": expected unsqueeze_dim to come before the last of ", "the ", cos.dim(),
              " dimensions of cos, got ", unsqueeze_dim);
  const c10::SymDimVector angles = angle_sizes(cos, dim);
  TORCH_SYM_CHECK((angles[3] % 2).sym_eq(0), kOp, ": expected cos to have an even last size, got ",
                  cos.sym_sizes());
  for (const auto& [name, x] : {std::pair("q", q), {"k", k}}) {
    check.floating(name, x);
    TORCH_CHECK(x.dim() > cos.dim() && x.dim() <= 4, kOp, ": expected ", name,
                " to have more dimensions than cos and at most 4, got shapes ", x.sym_sizes(),
                " and ", cos.sym_sizes());
    bool fits = angles[3].sym_le(x.sym_size(-1)).expect_true(__FILE__, __LINE__);
    for (int64_t d = -2; d >= -x.dim(); --d) {
      fits = fits && (TORCH_GUARD_OR_FALSE(angles[4 + d].sym_eq(1)) ||
                      angles[4 + d].sym_eq(x.sym_size(d)).expect_true(__FILE__, __LINE__));
    }
    TORCH_CHECK(fits, kOp, ": expected cos, unsqueezed at dimension ", unsqueeze_dim,
                ", to broadcast to ", name, " and to be no wider, got shapes ", cos.sym_sizes(),
                " and ", x.sym_sizes());
  }
  return dim;
}

// Whether heads and tokens lie in the other order, as a projection's view has them. The result is
// laid out so too, which spares attention and the projection's gradient a copy.
bool is_transposed(const Tensor& x) {
  return x.dim() >= 3 && TORCH_GUARD_OR_FALSE(x.sym_stride(-3).sym_lt(x.sym_stride(-2)));
}

template <bool kMeta>
Tensor result_for(const Tensor& x, bool beside) {
  c10::SymDimVector sizes(x.sym_sizes());
  const bool transposed = is_transposed(x);
  if (transposed) std::swap(sizes[x.dim() - 3], sizes[x.dim() - 2]);
  c10::SymDimVector strides(sizes.size(), 1);
  for (int64_t d = x.dim() - 1; d > 0; --d) strides[d - 1] = strides[d] * sizes[d].max(1);
  if (transposed) std::swap(strides[x.dim() - 3], strides[x.dim() - 2]);
  if (kMeta || !beside) return at::empty_strided_symint(x.sym_sizes(), strides, x.options());
  Tensor result = interop::empty_beside(x, {x.numel()}, x.scalar_type());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), C10_AS_INTARRAYREF_SLOW(strides));
  return result;
}

// With four dimensions, in the order of the result's memory.
View arranged(View view, bool transposed) {
  view.sizes.insert(view.sizes.begin(), 4 - view.sizes.size(), 1);
  view.strides.insert(view.strides.begin(), 4 - view.strides.size(), 0);
  if (transposed) {
    std::swap(view.sizes[1], view.sizes[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return view;
}

View broadcast(const Tensor& angles, int64_t dim, const View& x, bool transposed) {
  View view = runtime::read(angles, runtime::Layout::Strided);
  view.sizes.insert(view.sizes.begin() + dim, 1);
  view.strides.insert(view.strides.begin() + dim, 0);
  view = arranged(std::move(view), transposed);
  for (size_t d = 0; d < 3; ++d) {
    if (std::exchange(view.sizes[d], x.sizes[d]) == 1) view.strides[d] = 0;
  }
  return view;
}

struct Rotation {
  Tensor cos;
  Tensor sin;
  int64_t dim;
  bool of_gradient;
};

void record(runtime::Launch& launch, const Rotation& rotation, const Tensor& input,
            const Tensor& result, bool transposed, runtime::Order order) {
  const View x = arranged(runtime::read(input, runtime::Layout::Strided), transposed);
  const View out = arranged(runtime::write(result), transposed);
  const View cos = broadcast(rotation.cos, rotation.dim, x, transposed);
  const View sin = broadcast(rotation.sin, rotation.dim, x, transposed);
  const int64_t half = cos.sizes[3] / 2;
  const int64_t rest = x.sizes[3] - 2 * half;
  const int64_t head_threads = ceil_div(half * x.item_size, 16) + ceil_div(rest * x.item_size, 16);
  const uint32_t threads = workgroup_size(launch.device(), 128);

  const auto rotate_chunk = [&](runtime::Chunk chunk) {
    const auto boxes_of = [&](const View& view) { return runtime::boxes(view, 3, chunk); };
    const std::array boxes{boxes_of(x), boxes_of(cos), boxes_of(sin), boxes_of(out)};
    for (size_t i = 0; i < boxes[0].size(); ++i) {
      uint64_t offsets = half * x.item_size | rest * x.item_size;
      const auto bind = [&](const View& box) {
        const runtime::Strided bound = launch.strided(box);
        shader::Heads heads{bound.address};
        for (size_t d = 0; d < 3; ++d) {
          if (box.sizes[d] > 1) offsets |= heads.strides[d] = bound.strides[d] * box.item_size;
        }
        offsets |= heads.address;
        return heads;
      };
      const c10::DimVector& sizes = boxes[0][i].sizes;
      const shader::Parameters p{.x = bind(boxes[0][i]),
                                 .cosines = bind(boxes[1][i]),
                                 .sines = bind(boxes[2][i]),
                                 .result = launch.dense(boxes[3][i]),
                                 .sizes = {u32(sizes[0]), u32(sizes[1]), u32(sizes[2])}};
      const bool whole = (offsets | p.result) % 16 == 0;
      const auto kernel = shader::rope({.THREADS = threads,
                                        .TYPE = float_type(input),
                                        .ANGLE_TYPE = float_type(rotation.cos),
                                        .HALF = half,
                                        .REST = rest,
                                        .TRANSPOSED = rotation.of_gradient,
                                        .WHOLE_VECTORS = whole});
      const int64_t groups = ceil_div(sizes[0] * sizes[1] * sizes[2] * head_threads, threads);
      const DeviceInfo& device = launch.device();
      launch.describe(RopeCall{{runtime::with_traits(kernel, device), p, groups},
                               device.features.full_subgroups ? device.subgroup_size : 1},
                      {p.x.address, p.cosines.address, p.sines.address}, {p.result});
      launch.dispatch(kernel, p, groups, order);
    }
  };
  launch.for_chunks(x.numel() / x.sizes[3], {x, cos, sin, out}, rotate_chunk,
                    {.max_rows = kMaxDimension / head_threads});
}

Tensor with_contiguous_heads(const Tensor& x) {
  return x.size(-1) <= 1 || x.stride(-1) == 1 ? x : readable(x).contiguous();
}

template <bool kMeta, bool kOfGradient>
Pair rotate(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
            int64_t unsqueeze_dim) {
  const int64_t dim = check(q, k, cos, sin, unsqueeze_dim);
  // A gradient is in ordinary memory, since torch's own functions come next.
  const std::array results{result_for<kMeta>(q, !kOfGradient), result_for<kMeta>(k, !kOfGradient)};
  if (!kMeta) {
    Checker(kOp, "q", q).dimension("elements in a head", std::max(q.size(-1), k.size(-1)));
    const Rotation rotation{with_contiguous_heads(cos), with_contiguous_heads(sin), dim,
                            kOfGradient};
    const std::array inputs{with_contiguous_heads(q), with_contiguous_heads(k)};
    runtime::Launch launch(q.device(), runtime::Overlap::WhenDisjoint);
    for (const size_t i : {0, 1}) {
      if (inputs.at(i).numel() == 0) continue;
      record(launch, rotation, inputs.at(i), results.at(i), is_transposed(i == 0 ? q : k),
             i == 0 ? runtime::Order::AfterEarlier : runtime::Order::Independent);
    }
    launch.finish();
  }
  return {results[0], results[1]};
}

template <bool kOfGradient>
Pair below_autograd(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                    int64_t unsqueeze_dim) {
  static const auto op = find_op<decltype(rotate<false, false>)>(
      kOfGradient ? "gpuops::_rope_backward" : "gpuops::rope");
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(q, k, cos, sin, unsqueeze_dim);
}

template <bool kOfGradient>
Pair differentiable(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                    int64_t unsqueeze_dim);

// It is linear, so each of the two ops is the other's gradient.
template <bool kOfGradient>
struct Rope : torch::autograd::Function<Rope<kOfGradient>> {
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const Tensor& cos, const Tensor& sin, int64_t unsqueeze_dim) {
    context->save_for_backward({cos, sin});
    context->saved_data["unsqueeze_dim"] = unsqueeze_dim;
    const auto [of_q, of_k] = below_autograd<kOfGradient>(q, k, cos, sin, unsqueeze_dim);
    if (!q.requires_grad()) context->mark_non_differentiable({of_q});
    if (!k.requires_grad()) context->mark_non_differentiable({of_k});
    return {of_q, of_k};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list angles = context->get_saved_variables();
    const auto [of_q, of_k] = differentiable<!kOfGradient>(
        grads[0], grads[1], angles[0], angles[1], context->saved_data["unsqueeze_dim"].toInt());
    return {of_q, of_k, Tensor(), Tensor(), Tensor()};
  }
};

template <bool kOfGradient>
Pair differentiable(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                    int64_t unsqueeze_dim) {
  TORCH_CHECK(!needs_grad(kOp, cos) && !needs_grad(kOp, sin), kOp,
              ": cos and sin get no gradient, but one of them requires grad; detach it");
  const bool to_q = needs_grad(kOp, q);
  if (!needs_grad(kOp, k) && !to_q)
    return below_autograd<kOfGradient>(q, k, cos, sin, unsqueeze_dim);
  for (const auto& [name, tensor] : {std::pair("q", q), {"k", k}, {"cos", cos}, {"sin", sin}})
    check_dense(kOp, name, tensor);
  const variable_list both = Rope<kOfGradient>::apply(q, k, cos, sin, unsqueeze_dim);
  return {both[0], both[1]};
}

template <bool kOfGradient>
void define(torch::Library& m, const char* name) {
  m.def(schema(
      name,
      "(Tensor q, Tensor k, Tensor cos, Tensor sin, *, int unsqueeze_dim=1) -> (Tensor, Tensor)"));
  implement<&rotate<false, kOfGradient>, &rotate<true, kOfGradient>>(
      m, name, torch::CppFunction(&differentiable<kOfGradient>));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  define<false>(m, kOp);
  define<true>(m, "_rope_backward");
}

}  // namespace gpuops::ops::layers
