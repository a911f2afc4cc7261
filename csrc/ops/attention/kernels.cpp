// Describes a problem to attention's kernels, and records those that the plans choose.
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "device/generator.h"
#include "ops/attention/problem.h"
#include "ops/attention/rivals.h"
#include "ops/head_binder.h"
#include "ops/sliced_dispatch.h"
#include "ops/tuner.h"
#include "runtime/devices.h"

namespace gpuops::ops::attention {
namespace {

using runtime::Launch;
using runtime::Layout;
using runtime::View;

constexpr const char* kFirstFault =
    "cached_attention: first_pos {} is outside a cache of {} positions";
constexpr uint32_t kSeesAll = 1U << 30;
constexpr int64_t kGatherBudget = 512 * kMiB;

// With sizes of 1 added before dimension `d`, up to four dimensions.
View as_heads(const Tensor& tensor, size_t d) {
  View view = runtime::read(tensor, tensor.dtype() == at::kBool ? Layout::Dense : Layout::Strided);
  view.sizes.insert(view.sizes.begin() + d, 4 - view.sizes.size(), 1);
  view.strides.insert(view.strides.begin() + d, 4 - view.strides.size(), 0);
  return view;
}

Shape shape_of(const Problem& problem) {
  const auto& [k, v] = problem.keys;
  const int64_t head_dim = problem.cached ? 2 : 1;
  const bool masked = problem.mask.defined() && problem.mask.numel() > 0;
  return {.type = float_type(problem.query),
          .key_type = problem.scales[0].defined() ? INT8 : float_type(k),
          .mask_type = !masked          ? ABSENT
                       : problem.cached ? BOOL
                                        : float_type(problem.mask),
          .sink_type = float_type(problem.sinks),
          .sequences = problem.batch(),
          .heads = k.size(head_dim),
          .group = problem.query.size(head_dim) / k.size(head_dim),
          .queries = problem.tokens(),
          .keys = problem.capacity(),
          .k_dim = k.size(3),
          .v_dim = v.size(3),
          .dropout = problem.dropout > 0,
          .cached = problem.cached,
          .capped = problem.softcap != 0,
          .textures = problem.textures != nullptr ? problem.textures->variant() : ""};
}

struct Recorder {
  Recorder(Launch& launch, const Problem& problem)
      : launch(launch), bind(launch, problem.cached), shape(shape_of(problem)) {
    const auto& [k, v] = problem.keys;
    p = {.query_heads = u32(shape.query_heads()),
         .group = u32(shape.group),
         .lookahead = problem.causal ? 0 : kSeesAll,
         .drop_below = u32(std::llround(problem.dropout * 65536)),
         .scale = static_cast<float>(problem.scale),
         .softcap = static_cast<float>(problem.softcap),
         .kept_scale = static_cast<float>(problem.dropout < 1 ? 1 / (1 - problem.dropout) : 0)};
    if (shape.mask_type != ABSENT)
      operands.mask = bind.as_it_lies(as_heads(problem.mask, problem.cached ? 1 : 0));
    operands.sinks = launch.dense(runtime::read(problem.sinks));
    if (problem.cached) return;
    operands.own[0] = bind.read(problem.query);
    operands.other[0] = bind.read(k);
    operands.other[1] = bind.read(v);
  }

  // Comes before the dispatches of a pass.
  void describe(uint32_t pass) {
    p.problem = launch.constants(operands);
    p.sequences = u32(shape.sequences);
    p.own_rows = u32(shape.own_rows(pass));
    p.other_rows = u32(shape.other_rows(pass));
  }

  void dispatch(const Work& work) {
    dispatch_sliced(launch, work.kernel, p, work.groups,
                    std::llround(work.group_flops / vulkan::kFlopsPerByte));
  }

  void decode() {
    const DecodePlan plan = plan_decoding(launch.device(), shape);
    const int64_t parts = shape.sequences * shape.query_heads() * shape.queries * plan.splits;
    p.splits = u32(plan.splits);
    describe(shader::FORWARD);
    // Lavapipe loads even in a branch that no lane takes.
    p.statistics =
        plan.splits > 1 ? launch.scratch(parts * (ceil_div(shape.v_dim, 4) + 1) * 16) : p.problem;
    dispatch(plan);
    p.sharers = u32(plan.sharers);
    if (plan.splits > 1) dispatch({plan.kernel, plan.merging_groups});
    p.sharers = 0;
  }

  // Replaces an operand of a SCALED kernel with its float16 copy, and gives the units.
  Address scale(Heads& rows, int64_t heads, int64_t count, int64_t dim, bool in_place) {
    const int64_t vectors = ceil_div(dim, 8);
    const int64_t planes = shape.sequences * heads;
    const auto head_bytes = static_cast<uint64_t>(count * vectors * 16);
    const Heads copy = in_place ? rows
                                : Heads{launch.scratch(planes * count * vectors * 16),
                                        heads * head_bytes, head_bytes, head_bytes / count, 2};
    const auto kernel = shader::attention_scale(
        {.THREADS = workgroup_size(launch.device(), 256), .TYPE = BFLOAT16, .LANES = vectors});
    const shader::ScaleParameters parameters{.from = std::exchange(rows, copy),
                                             .to = copy,
                                             .units = launch.scratch(planes * count * 4),
                                             .heads = u32(heads),
                                             .rows = u32(count)};
    dispatch_sliced(launch, kernel, parameters, planes * ceil_div(count, kernel.THREADS / vectors),
                    int64_t{32} * kernel.THREADS);
    return parameters.units;
  }

  void scale_operands(uint32_t pass) {
    for (const size_t i : {0, 1}) {
      const int64_t dim = i == 0 ? shape.k_dim : shape.v_dim;
      if (i == 0 || pass != shader::FORWARD)
        operands.units[i] = scale(operands.own[i], shape.query_heads(), shape.queries, dim, false);
      operands.units[2 + i] = scale(shape.cached ? operands.cache.gathered[i] : operands.other[i],
                                    shape.heads, shape.keys, dim, shape.cached);
    }
  }

  // Both backward passes are SCALED, or neither.
  void take_tiles(const Kernel& kernel, int repeats = 1) {
    const TilePlan plan = plan_tiles(launch.device(), shape, kernel);
    if (kernel.SCALED && kernel.PASS != shader::KEY_GRADIENTS) scale_operands(kernel.PASS);
    describe(kernel.PASS);
    TORCH_CHECK(plan.fits_loops, "scaled_dot_product_attention: a sequence of ", p.other_rows,
                " is too long for this device, whose driver may cut long loops short; shorten it, "
                "or use the CPU");
    p.band = u32(plan.band);
    if (shape.mask_type != ABSENT) {
      // The kernel counts the mask's own planes.
      const shader::Parameters whole = p;
      if (operands.mask.sequence == 0) p.sequences = 1;
      if (operands.mask.head == 0) p.query_heads = 1;
      const Work ranges =
          plan_mask_ranges(launch.device(), shape, plan, int64_t{p.sequences} * p.query_heads);
      p.mask_ranges = launch.scratch(ranges.groups * 16);
      dispatch(ranges);
      p.sequences = whole.sequences;
      p.query_heads = whole.query_heads;
    }
    tuner::repeat(launch, repeats, [&] { dispatch(plan); });
  }

  Launch& launch;
  HeadBinder bind;
  Shape shape;
  shader::Problem operands{};
  shader::Parameters p;
};

shader::Indices bind_indices(Launch& launch, const Tensor& indices, int64_t otherwise) {
  if (!indices.defined()) return {.item_bytes = 8, .otherwise = otherwise};
  const uint32_t bytes = u32(indices.element_size());
  return {.address = launch.dense(runtime::read(indices)),
          .stride = indices.dim() == 0 ? 0 : bytes,
          .item_bytes = bytes};
}

void bind_cache(Recorder& recorder, const Problem& problem, KeyRange keys) {
  auto& [launch, bind, shape, operands, p] = recorder;
  const bool paged = problem.positions.is_paged() && keys.slots.count > 0;
  const auto bind_slots = [&](const Tensor& cache) -> Heads {
    if (!cache.defined() || problem.textures != nullptr) return {};
    // Nothing is read then, but lavapipe loads even in a branch that no lane takes.
    if (keys.slots.count == 0) return {recorder.launch.scratch(16)};
    View view = as_heads(cache, 3);
    if (!paged)
      view = view.narrow(0, 0, problem.batch()).narrow(1, keys.slots.first, keys.slots.count);
    Heads heads = paged ? recorder.bind.sparsely(view) : recorder.bind.as_it_lies(view);
    // Only the slots that are seen are bound, but kernels count from slot 0.
    if (!paged) heads.address -= keys.slots.first * heads.row;
    recorder.shape.short_strides &= heads.row <= UINT32_MAX;
    if (cache.dim() == 4)
      recorder.shape.whole_vectors &= HeadBinder::has_whole_vectors(heads, view);
    return heads;
  };
  shape.keys = keys.longest;
  operands.other[0] = bind_slots(problem.keys[0]);
  operands.other[1] = bind_slots(problem.keys[1]);
  operands.cache = {
      .starts = bind_indices(launch, problem.positions.tensor, problem.positions.start),
      .firsts = bind_indices(launch, problem.first_pos, 0),
      .scales = {bind_slots(problem.scales[0]), bind_slots(problem.scales[1])},
      .start_fault = launch.fault_slot(problem.positions.fault),
      .first_fault = launch.fault_slot(kFirstFault),
      .last_start = problem.last_start(),
      .mask_length = problem.mask.defined() ? problem.mask.size(1) : 0,
      .capacity = u32(problem.capacity()),
      .window = static_cast<int32_t>(problem.window),
      .pages = problem.textures != nullptr ? problem.textures->pages() : Pages{}};
  if (!paged) return;
  shape.page = problem.keys[0].size(1);
  operands.cache.table =
      kv_cache::bind_table(launch, problem.positions.block_table, problem.keys[0].size(0));
}

// `trial` is as the tuner takes it.
Kernel choose_tiles(const Problem& problem, const Shape& shape, uint32_t pass,
                    tuner::Trial<const Kernel&> trial) {
  const c10::Device device = problem.query.device();
  const DeviceInfo& info = runtime::device_info(device);
  const Kernel first = plan_tiled_kernel(info, shape, pass);
  const int64_t heads = shape.sequences * shape.query_heads();
  if (problem.textures != nullptr ||
      !tuner::is_worth_choosing(4.0 * static_cast<double>(heads * shape.dim()) *
                                static_cast<double>(shape.queries * shape.keys))) {
    return first;
  }
  const std::array kind{tuner::bucket(heads), tuner::bucket(shape.queries),
                        tuner::bucket(shape.keys), shape.group, int64_t{problem.causal}};
  return tuner::choose(device, rivals_of(first, info), kind, trial);
}

// Without a `tiled` kernel, it decodes.
void record_forward(const Problem& problem, const Attended& attended, device::Philox random,
                    const std::optional<Kernel>& tiled, int repeats = 1) {
  Launch launch(problem.query.device());
  Recorder recorder(launch, problem);
  auto& [_, bind, shape, operands, p] = recorder;
  operands.results[1] = bind.write(attended.result);
  operands.saved_seed = launch.dense(runtime::write(attended.seed));
  operands.saved_offset = launch.dense(runtime::write(attended.offset));
  p.log_sum_exp = launch.dense(runtime::write(attended.log_sum_exp));
  p.seed = random.seed;
  p.offset = random.offset;
  tiled ? recorder.take_tiles(*tiled, repeats) : recorder.decode();
  bind.copy_back();
  launch.finish();
}

// The last of the `passes` is repeated.
void record_backward(const Problem& problem, const Attended& attended, const Tensor& grad_result,
                     const Gradients& gradients, std::span<const Kernel> passes, int repeats = 1) {
  Launch launch(problem.query.device());
  Recorder recorder(launch, problem);
  auto& [_, bind, shape, operands, p] = recorder;
  operands.own[1] = bind.read(grad_result);
  operands.results[0] = bind.write(gradients.query);
  operands.attended = bind.read(attended.result);
  operands.mask_gradient = launch.dense(runtime::update(gradients.scores));
  if (shape.dropout) {
    operands.saved_seed = launch.dense(runtime::read(attended.seed));
    operands.saved_offset = launch.dense(runtime::read(attended.offset));
  }
  p.log_sum_exp = launch.dense(runtime::read(attended.log_sum_exp));
  p.statistics = launch.dense(runtime::write(gradients.statistics));
  Kernel for_queries = passes[0];
  for_queries.MASK_GRADIENT = gradients.scores.defined();
  recorder.take_tiles(for_queries, passes.size() == 1 ? repeats : 1);
  if (passes.size() > 1) {
    std::swap(operands.own, operands.other);
    std::swap(operands.mask.row, operands.mask.item);
    std::ranges::rotate(operands.units, operands.units + 2);
    operands.results[0] = bind.write(gradients.key);
    operands.results[1] = bind.write(gradients.value);
    recorder.take_tiles(passes[1], repeats);
  }
  bind.copy_back();
  launch.finish();
}

}  // namespace

void record_cached(Launch& launch, const Problem& problem, KeyRange keys, const Tensor& result,
                   const std::optional<Kernel>& tiled, int repeats) {
  Recorder recorder(launch, problem);
  bind_cache(recorder, problem, keys);
  Shape& shape = recorder.shape;
  shader::Cache& cache = recorder.operands.cache;
  int64_t max_rows = std::max<int64_t>(1, (1 << 22) / shape.query_heads());
  if (tiled) {
    // Makes room to gather as many sequences as the budget allows, and limits the chunks to those.
    const int64_t head_bytes = shape.keys * shape.gathered_row(tiled->KEY_TYPE, shape.dim());
    const int64_t sequences = std::clamp<int64_t>(
        tuned("attention.gather_bytes", kGatherBudget) / (2 * shape.heads * head_bytes), 1,
        shape.sequences);
    max_rows = std::min(max_rows, sequences * shape.queries);
    for (const size_t i : {0, 1}) {
      const uint64_t row = shape.gathered_row(tiled->KEY_TYPE, i == 0 ? shape.k_dim : shape.v_dim);
      const uint64_t sequence = shape.heads * shape.keys * row;
      cache.gathered[i] = {launch.scratch(sequences * static_cast<int64_t>(sequence)), sequence,
                           shape.keys * row, row};
    }
  }

  const View query = runtime::read(problem.query, Layout::Strided);
  const View out = runtime::write(result);
  const auto attend_box = [&](const View& box, int64_t sequence, int64_t token) {
    shape.sequences = box.sizes[0];
    shape.queries = box.sizes[1];
    cache.first_sequence = u32(sequence);
    cache.first_token = u32(token);
    recorder.operands.own[0] = recorder.bind.in_vectors(box);
    recorder.operands.results[1] = recorder.bind.in_vectors(
        out.narrow(0, sequence, shape.sequences).narrow(1, token, shape.queries));
    if (tiled) {
      recorder.describe(shader::FORWARD);
      recorder.dispatch(plan_gather(launch.device(), shape, tiled->KEY_TYPE));
      recorder.take_tiles(*tiled, repeats);
    } else {
      recorder.decode();
    }
    recorder.bind.copy_back();
  };
  launch.for_token_boxes(query, {query, out}, attend_box, {.max_rows = max_rows});
}

std::optional<Kernel> choose_for_prompt(const Problem& problem, KeyRange keys,
                                        const Tensor& result) {
  if (result.numel() == 0) return std::nullopt;
  Shape shape = shape_of(problem);
  shape.keys = keys.longest;
  if (!is_gathered(runtime::device_info(result.device()), shape)) return std::nullopt;
  // A trial reads the cache as it is before the call's keys are written.
  return choose_tiles(problem, shape, shader::FORWARD, [&](const Kernel& rival, int repeats) {
    const Tensor own = at::empty_like(result);
    Launch launch(result.device());
    record_cached(launch, problem, keys, own, rival, repeats);
    launch.finish();
    return std::vector{own};
  });
}

void launch_forward(const Problem& problem, const Attended& attended) {
  const auto random =
      problem.dropout > 0 ? device::reserve_philox({}, problem.query.device()) : device::Philox{};
  const Shape shape = shape_of(problem);
  std::optional<Kernel> tiled;
  if (shape.queries > 1 || shape.dropout) {
    tiled = choose_tiles(problem, shape, shader::FORWARD, [&](const Kernel& rival, int repeats) {
      Attended own = attended;
      own.result = at::empty_like(attended.result);
      own.log_sum_exp = at::empty_like(attended.log_sum_exp);
      record_forward(problem, own, random, rival, repeats);
      return std::vector{own.result, own.log_sum_exp};
    });
  }
  record_forward(problem, attended, random, tiled);
}

void launch_backward(const Problem& problem, const Attended& attended, const Tensor& grad_result,
                     const Gradients& gradients) {
  const Shape shape = shape_of(problem);
  std::vector<Kernel> passes;
  const auto trial = [&](const Kernel& rival, int repeats) {
    std::vector<Kernel> tried = passes;
    tried.push_back(rival);
    Gradients own = gradients;
    own.scores = Tensor();
    if (passes.empty()) {
      own.query = at::empty_like(gradients.query);
    } else {
      own.key = at::empty_like(gradients.key);
      own.value = at::empty_like(gradients.value);
    }
    record_backward(problem, attended, grad_result, own, tried, repeats);
    return passes.empty() ? std::vector{own.query} : std::vector{own.key, own.value};
  };
  passes.push_back(choose_tiles(problem, shape, shader::QUERY_GRADIENT, trial));
  if (gradients.key.defined())
    passes.push_back(choose_tiles(problem, shape, shader::KEY_GRADIENTS, trial));
  record_backward(problem, attended, grad_result, gradients, passes);
}

}  // namespace gpuops::ops::attention
