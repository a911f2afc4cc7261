// Binds scaled_dot_product_attention's tensors, and records the kernels that its plans choose.
#include "ops/sdpa/kernels.h"

#include <cmath>

#include "device/generator.h"
#include "ops/sdpa/plan.h"

namespace gpuops::ops::sdpa {
namespace {

using runtime::Launch;
using runtime::Layout;
using runtime::Strided;
using shader::Heads;
using shader::Operands;
using shader::Parameters;

constexpr uint32_t kSeesAll = 1U << 30;
constexpr int64_t kShortLoop = 65535;

Shape shape_of(const Problem& problem) {
  return {.type = float_type(problem.query),
          .mask_type = float_type(problem.mask),
          .sequences = problem.query.size(0),
          .heads = problem.key.size(1),
          .group = problem.query.size(1) / problem.key.size(1),
          .queries = problem.query.size(2),
          .keys = problem.key.size(2),
          .k_dim = problem.key.size(3),
          .v_dim = problem.value.size(3),
          .dropout = problem.dropout > 0};
}

// In bytes, for a dimension counted from the last. It is 0 where the tensor is broadcast.
uint64_t stride_of(const Tensor& tensor, const Strided& bound, int64_t from_last) {
  const int64_t d = tensor.dim() - 1 - from_last;
  return d < 0 || tensor.size(d) == 1 ? 0 : bound.strides[d] * tensor.element_size();
}

Heads heads_of(const Tensor& tensor, const Strided& bound) {
  return {bound.address, stride_of(tensor, bound, 3), stride_of(tensor, bound, 2),
          stride_of(tensor, bound, 1)};
}

// Kernels move whole vectors, so any other layout goes through a padded copy.
class Binder {
 public:
  explicit Binder(Launch& launch) : launch_(launch) {}

  Heads read(const Tensor& tensor) {
    const Strided own = launch_.strided(runtime::read(tensor, Layout::Strided));
    if (suits_kernels(tensor, own)) return heads_of(tensor, own);
    const Strided copy = padded(tensor);
    launch_.copy(copy, own, tensor.sizes(), tensor.element_size());
    return heads_of(tensor, copy);
  }

  Heads write(const Tensor& tensor) {
    const Strided own = launch_.strided(runtime::write(tensor, Layout::Strided));
    if (suits_kernels(tensor, own)) return heads_of(tensor, own);
    copies_.push_back({&tensor, own, padded(tensor)});
    return heads_of(tensor, copies_.back().padded);
  }

  shader::Mask read_mask(const Tensor& mask) {
    if (!mask.defined()) return {};
    const Strided bound = launch_.strided(runtime::read(mask, Layout::Strided));
    return {bound.address, stride_of(mask, bound, 3), stride_of(mask, bound, 2),
            stride_of(mask, bound, 1), stride_of(mask, bound, 0)};
  }

  void finish() {
    for (const auto& [tensor, own, copy] : copies_) {
      launch_.copy(own, copy, tensor->sizes(), tensor->element_size());
    }
    launch_.finish();
  }

 private:
  struct Copy {
    const Tensor* tensor;
    Strided own;
    Strided padded;
  };

  static bool suits_kernels(const Tensor& tensor, const Strided& bound) {
    const auto [address, sequence, head, row] = heads_of(tensor, bound);
    const auto row_bytes = static_cast<uint64_t>(tensor.size(3) * tensor.element_size());
    return (address | sequence | head | row | row_bytes) % 16 == 0 && bound.strides[3] == 1 &&
           row <= UINT32_MAX;
  }

  Strided padded(const Tensor& tensor) {
    const int64_t row = round_up(tensor.size(3), 16 / tensor.element_size());
    const int64_t head = tensor.size(2) * row;
    const int64_t sequence = tensor.size(1) * head;
    const int64_t bytes = tensor.size(0) * sequence * tensor.element_size();
    return {row == tensor.size(3) ? launch_.scratch(bytes) : launch_.scratch(bytes, 0),
            {sequence, head, row, 1}};
  }

  Launch& launch_;
  std::vector<Copy> copies_;
};

// Cuts the grid into parts that finish before a watchdog fires.
template <class AnyKernel, class AnyParameters>
void dispatch_in_parts(Launch& launch, const AnyKernel& kernel, AnyParameters p, int64_t groups,
                       double flops) {
  const auto dispatch_part = [&](runtime::Chunk part) {
    p.first_group = u32(part.first);
    p.end_group = u32(part.first + part.count);
    launch.dispatch(kernel, p, part.count);
  };
  launch.for_chunks(groups, {}, dispatch_part, {.flops = flops});
}

Parameters parameters_of(const Problem& problem, const Shape& shape) {
  return {.sequences = u32(shape.sequences),
          .query_heads = u32(shape.query_heads()),
          .group = u32(shape.group),
          .lookahead = problem.causal ? 0 : kSeesAll,
          .drop_below = u32(std::llround(problem.dropout * 65536)),
          .scale = static_cast<float>(problem.scale),
          .kept_scale = static_cast<float>(problem.dropout < 1 ? 1 / (1 - problem.dropout) : 0)};
}

Address record_mask_ranges(Launch& launch, const TilePlan& plan, const shader::Mask& mask,
                           Parameters p) {
  if (mask.sequence == 0) p.sequences = 1;
  if (mask.head == 0) p.query_heads = 1;
  const int64_t tiles = plan.tiles * p.sequences * p.query_heads;
  p.mask_ranges = launch.scratch(tiles * 16);
  // An element costs about as much as this many operations of a product.
  const double flops = 256.0 * plan.kernel.TILE * static_cast<double>(tiles * plan.other_rows);
  dispatch_in_parts(launch, plan_mask_ranges(launch.device(), plan.kernel), p, tiles, flops);
  return p.mask_ranges;
}

void record_tiles(Launch& launch, const TilePlan& plan, const Operands& operands, Parameters p) {
  TORCH_CHECK(!launch.device().tuning.short_loops || plan.iterations <= kShortLoop,
              "scaled_dot_product_attention: a sequence of ", plan.other_rows,
              " is too long for this device, whose driver may cut long loops short; shorten it, or "
              "use the CPU");
  p.operands = launch.constants(operands);
  p.band = u32(plan.band);
  p.own_rows = u32(plan.own_rows);
  p.other_rows = u32(plan.other_rows);
  if (plan.kernel.MASK_TYPE != ABSENT) {
    p.mask_ranges = record_mask_ranges(launch, plan, operands.mask, p);
  }
  dispatch_in_parts(launch, plan.kernel, p, plan.groups, plan.flops);
}

// Its parameters are all push constants, since decoding is bound by latency. False if they do not
// fit, with nothing recorded.
bool record_one_query(Launch& launch, const Problem& problem, const Shape& shape,
                      const Operands& operands, const Attended& attended) {
  bool fits = attended.result.is_contiguous();
  const auto narrow = [&](uint64_t bytes, uint64_t unit = 16) {
    fits &= bytes / unit <= UINT32_MAX;
    return static_cast<uint32_t>(bytes / unit);
  };
  const Heads& q = operands.own[0];
  const auto& [k, v] = operands.other;
  const shader::Mask& mask = operands.mask;
  const uint64_t item = item_bytes(shape.mask_type);
  one_query::Parameters p{.q = q.address,
                          .k = k.address,
                          .v = v.address,
                          .mask = mask.address,
                          .q_strides = {narrow(q.sequence), narrow(q.head)},
                          .k_strides = {narrow(k.sequence), narrow(k.head), narrow(k.row)},
                          .v_strides = {narrow(v.sequence), narrow(v.head), narrow(v.row)},
                          .mask_strides = {narrow(mask.sequence, item), narrow(mask.head, item),
                                           narrow(mask.other, item)},
                          .keys = problem.causal ? 1 : u32(shape.keys),
                          .scale = static_cast<float>(problem.scale)};
  if (!fits || mask.other * shape.keys > UINT32_MAX) return false;

  const auto [kernel, groups, splits] = plan_one_query(launch.device(), shape);
  const int64_t rows = shape.sequences * shape.query_heads();
  p.result = launch.dense(runtime::write(attended.result));
  p.log_sum_exp = launch.dense(runtime::write(attended.log_sum_exp));
  // Lavapipe loads even in a branch that no lane takes.
  p.parts = splits > 1 ? launch.scratch(rows * splits * (shape.v_dim + 2) * 4) : p.log_sum_exp;
  p.splits = u32(splits);
  // Bound by memory, so each item counts for far more than its two operations.
  const double flops = 32.0 * static_cast<double>(rows * shape.keys * (shape.k_dim + shape.v_dim));
  dispatch_in_parts(launch, kernel, p, groups, flops);
  p.merging = 1;
  if (splits > 1) dispatch_in_parts(launch, kernel, p, rows, 0);
  return true;
}

}  // namespace

void launch_forward(const Problem& problem, const Attended& attended) {
  const Shape shape = shape_of(problem);
  const c10::Device device = problem.query.device();
  const auto random = shape.dropout ? device::reserve_philox({}, device) : device::Philox{};
  Launch launch(device);
  Binder bind(launch);
  Operands operands{.own = {bind.read(problem.query)},
                    .other = {bind.read(problem.key), bind.read(problem.value)},
                    .mask = bind.read_mask(problem.mask)};
  const bool decoding = shape.queries == 1 && !shape.dropout;
  if (!decoding || !record_one_query(launch, problem, shape, operands, attended)) {
    operands.results[1] = bind.write(attended.result);
    Parameters p = parameters_of(problem, shape);
    p.log_sum_exp = launch.dense(runtime::write(attended.log_sum_exp));
    p.saved_seed = launch.dense(runtime::write(attended.seed));
    p.saved_offset = launch.dense(runtime::write(attended.offset));
    p.seed = random.seed;
    p.offset = random.offset;
    record_tiles(launch, plan_tiles(launch.device(), shape, shader::FORWARD), operands, p);
  }
  bind.finish();
}

void launch_backward(const Problem& problem, const Attended& attended, const Tensor& grad_result,
                     const Gradients& gradients) {
  const Shape shape = shape_of(problem);
  Launch launch(problem.query.device());
  Binder bind(launch);
  Operands operands{.own = {bind.read(problem.query), bind.read(grad_result)},
                    .other = {bind.read(problem.key), bind.read(problem.value)},
                    .results = {bind.write(gradients.query)},
                    .attended = bind.read(attended.result),
                    .mask = bind.read_mask(problem.mask)};
  Parameters p = parameters_of(problem, shape);
  p.log_sum_exp = launch.dense(runtime::read(attended.log_sum_exp));
  p.statistics = launch.dense(runtime::write(gradients.statistics));
  p.mask_gradient = launch.dense(runtime::update(gradients.scores));
  if (shape.dropout) {
    p.saved_seed = launch.dense(runtime::read(attended.seed));
    p.saved_offset = launch.dense(runtime::read(attended.offset));
  }
  TilePlan for_queries = plan_tiles(launch.device(), shape, shader::QUERY_GRADIENT);
  for_queries.kernel.MASK_GRADIENT = gradients.scores.defined();
  record_tiles(launch, for_queries, operands, p);

  if (gradients.key.defined()) {
    std::swap(operands.own, operands.other);
    std::swap(operands.mask.own, operands.mask.other);
    operands.results[0] = bind.write(gradients.key);
    operands.results[1] = bind.write(gradients.value);
    record_tiles(launch, plan_tiles(launch.device(), shape, shader::KEY_GRADIENTS), operands, p);
  }
  bind.finish();
}

}  // namespace gpuops::ops::sdpa
