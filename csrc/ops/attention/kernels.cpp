// Binds cached_attention's tensors, and records the kernels that its plans choose.
#include "ops/attention/op.h"
#include "ops/attention/plan.h"

namespace gpuops::ops::attention {
namespace {

using runtime::Launch;
using runtime::Layout;
using runtime::View;
using shader::Heads;
using shader::Parameters;

constexpr const char* kStartFault =
    "cached_attention: input_pos {} does not fit a cache of {} positions";
constexpr const char* kFirstFault =
    "cached_attention: first_pos {} is outside a cache of {} positions";
constexpr int64_t kGatherBudget = 512 * kMiB;

bool has_whole_vectors(const Heads& heads, int64_t dim, int64_t item_size) {
  return (heads.address | heads.sequence | heads.token | heads.head | dim * item_size) % 16 == 0 &&
         std::cmp_equal(heads.item, item_size);
}

Heads bind(Launch& launch, const View& view) {
  const runtime::Strided bound = launch.strided(view);
  const auto stride = [&](int64_t d) -> uint64_t {
    return d < view.dim() && (view.sizes[d] > 1 || d == 3) ? bound.strides[d] * view.item_size : 0;
  };
  return {bound.address, stride(0), stride(1), stride(2), stride(3)};
}

shader::Indices bind_indices(Launch& launch, const Tensor& indices, int64_t otherwise) {
  if (!indices.defined()) return {.item_bytes = 8, .otherwise = otherwise};
  const uint32_t bytes = u32(indices.element_size());
  return {.address = launch.dense(runtime::read(indices)),
          .stride = indices.dim() == 0 ? 0 : bytes,
          .item_bytes = bytes};
}

shader::Problem bind_problem(Launch& launch, const Problem& problem, runtime::Chunk slots) {
  // Only `slots` are bound, but kernels count from slot 0.
  const auto bind_cache = [&](const Tensor& cache) -> Heads {
    if (!cache.defined() || problem.textures != nullptr) return {};
    // Nothing is read then, but lavapipe loads even in a branch that no lane takes.
    if (slots.count == 0) return {launch.scratch(16)};
    Heads heads = bind(launch, runtime::read(cache, Layout::Strided)
                                   .narrow(0, 0, problem.batch())
                                   .narrow(1, slots.first, slots.count));
    heads.address -= slots.first * heads.token;
    return heads;
  };
  const bool masked = problem.key_mask.defined() && problem.key_mask.numel() > 0;
  return {.starts = bind_indices(launch, problem.positions.tensor, problem.positions.start),
          .firsts = bind_indices(launch, problem.first_pos, 0),
          .k = bind_cache(problem.caches[0]),
          .v = bind_cache(problem.caches[1]),
          .k_scales = bind_cache(problem.scales[0]),
          .v_scales = bind_cache(problem.scales[1]),
          .start_fault = launch.fault_slot(kStartFault),
          .first_fault = launch.fault_slot(kFirstFault),
          .last_start = problem.last_start(),
          .capacity = u32(problem.capacity()),
          .window = static_cast<int32_t>(problem.window),
          .mask = masked ? bind(launch, runtime::read(problem.key_mask)) : Heads{},
          .mask_length = masked ? problem.key_mask.size(1) : 0,
          .pages = problem.textures != nullptr ? problem.textures->pages() : Pages{}};
}

Shape shape_of(const Problem& problem, const shader::Problem& bound, int64_t keys) {
  const auto& [k, v] = problem.caches;
  return {.type = float_type(problem.query),
          .cache_type = problem.scales[0].defined() ? INT8 : float_type(k),
          .sequences = problem.batch(),
          .tokens = problem.tokens(),
          .heads = k.size(2),
          .group = problem.query.size(2) / k.size(2),
          .k_dim = k.size(3),
          .v_dim = v.size(3),
          .keys = keys,
          .capped = problem.softcap != 0,
          .whole_vectors = problem.textures != nullptr ||
                           (has_whole_vectors(bound.k, k.size(3), k.element_size()) &&
                            has_whole_vectors(bound.v, v.size(3), v.element_size())),
          .short_strides = (bound.k.token | bound.v.token | bound.k_scales.token |
                            bound.v_scales.token) <= UINT32_MAX,
          .masked = bound.mask_length > 0,
          .textures = problem.textures != nullptr ? problem.textures->variant() : ""};
}

void record_few_tokens(Launch& launch, const Shape& shape, Parameters p) {
  const auto [kernel, groups, splits] = plan_few_tokens(launch.device(), shape);
  const int64_t rows = shape.sequences * shape.tokens * shape.heads * shape.group;
  p.splits = u32(splits);
  if (splits > 1) {
    p.split_softmaxes = launch.scratch(rows * splits * 8);
    p.split_results = launch.scratch(rows * splits * round_up(shape.v_dim, 4) * 4);
  }
  launch.dispatch(kernel, p, groups * splits);
  if (splits > 1) launch.dispatch(plan_merge(launch.device(), shape, splits), p, rows);
}

}  // namespace

void record(Launch& launch, const Problem& problem, KeyRange keys, const Tensor& result) {
  const View query = runtime::read(problem.query, Layout::Strided);
  const View out = runtime::write(result);
  const shader::Problem bound = bind_problem(launch, problem, keys.slots);
  const Shape shape = shape_of(problem, bound, keys.longest);
  Parameters p{.problem = launch.constants(bound),
               .heads = u32(shape.heads),
               .group = u32(shape.group),
               .splits = 1,
               .scale = static_cast<float>(problem.scale),
               .softcap = static_cast<float>(problem.softcap)};
  int64_t max_rows = std::max<int64_t>(1, (1 << 22) / query.sizes[2]);
  const std::optional<PromptPlan> prompt = plan_prompt(launch.device(), shape);
  if (prompt) {
    // Makes room to gather as many sequences as the budget allows, and limits the chunks to those.
    const int64_t sequences = std::clamp<int64_t>(
        tuned("attention.gather_bytes", kGatherBudget) / (prompt->k_bytes + prompt->v_bytes), 1,
        shape.sequences);
    max_rows = std::min(max_rows, sequences * shape.tokens);
    p.gathered = u32(prompt->gathered);
    p.k_gathered = launch.scratch(sequences * prompt->k_bytes);
    p.v_gathered = launch.scratch(sequences * prompt->v_bytes);
  }

  const auto attend_box = [&](const View& box, int64_t sequence, int64_t token) {
    Shape part = shape;
    p.q = bind(launch, box);
    p.result = launch.dense(out.narrow(0, sequence, box.sizes[0]).narrow(1, token, box.sizes[1]));
    p.first_sequence = u32(sequence);
    p.first_token = u32(token);
    part.sequences = p.sequences = u32(box.sizes[0]);
    part.tokens = p.tokens = u32(box.sizes[1]);
    const bool whole_query = has_whole_vectors(p.q, shape.k_dim, box.item_size);
    const auto head_bytes = static_cast<uint64_t>(shape.k_dim * box.item_size);
    if (p.tokens == 1) p.q.token = head_bytes;
    // A tensor layout needs lines that follow each other, at 32-bit offsets.
    if (prompt && whole_query && p.q.token >= head_bytes && p.q.token < 8 * kMiB) {
      const int64_t heads = part.sequences * shape.heads;
      launch.dispatch(prompt->gather, p, heads * prompt->gather_groups);
      launch.dispatch(prompt->multiply, p,
                      heads * shape.group * ceil_div(part.tokens, prompt->multiply.TILE_TOKENS));
    } else {
      part.whole_vectors &= whole_query;
      record_few_tokens(launch, part, p);
    }
  };
  const double flops = 2.0 * static_cast<double>(shape.sequences * shape.tokens * query.sizes[2]) *
                       static_cast<double>(shape.keys * (shape.k_dim + shape.v_dim));
  launch.for_token_boxes(query, {query, out}, attend_box,
                         {.max_rows = max_rows, .flops = prompt ? flops : 2 * flops});
}

}  // namespace gpuops::ops::attention
