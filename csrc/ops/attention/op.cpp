// Schemas and checks of cached_attention, and its order with the write.
#include "ops/attention/problem.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops::attention {
namespace {

constexpr const char* kOp = "cached_attention";
constexpr std::array<kv_cache::Names, 2> kNames{
    {{"k_cache", "key", "k_scales"}, {"v_cache", "value", "v_scales"}}};

void check_per_sequence(const Checker& check, const char* name, const Tensor& indices,
                        const Tensor& query) {
  if (!indices.defined()) return;
  check.index(name, indices);
  TORCH_CHECK(indices.dim() <= 1, kOp, ": expected ", name, " to have shape [] or [batch], got ",
              indices.sym_sizes());
  check.shape(name, indices, query.sym_sizes().slice(0, indices.dim()));
}

void check_table(const Checker& check, const Problem& problem) {
  const Tensor& table = problem.positions.block_table;
  check.index("block_table", table);
  TORCH_CHECK(table.dim() == 2, kOp, ": expected block_table to have shape [batch, pages], got ",
              table.sym_sizes());
  check.shape("block_table", table, {problem.query.sym_size(0), table.sym_size(1)});
  TORCH_CHECK(problem.positions.tensor.defined(), kOp,
              ": expected input_pos to be a tensor with block_table, got an int");
}

void check_shapes(const Checker& check, const Problem& problem,
                  const std::array<Tensor, 2>& fresh) {
  const Tensor& query = problem.query;
  const auto& [k_cache, v_cache] = problem.keys;
  check.floating("query", query);
  TORCH_CHECK(query.dim() == 4, kOp,
              ": expected query to have shape [batch, seq, q_heads, dim], got ", query.sym_sizes());
  TORCH_CHECK(fresh[0].defined() == fresh[1].defined(), kOp,
              ": expected both key and value or neither, got one");
  for (size_t i = 0; i < 2; ++i) {
    const Tensor& cache = problem.keys.at(i);
    const kv_cache::Names& names = kNames.at(i);
    kv_cache::check_cache(check, names, cache, problem.scales.at(i));
    TORCH_CHECK(is_float_type(cache.scalar_type()) || problem.scales.at(i).defined(), kOp,
                ": expected ", names.cache, " to be float32, float16 or bfloat16, or int8 with ",
                names.scales, ", got ", dtype_name(cache.scalar_type()));
    TORCH_SYM_CHECK(cache.sym_size(3).sym_ge(1).sym_and(cache.sym_size(3).sym_le(kLargestHead)),
                    kOp, ": expected ", names.cache, " to have a head size from 1 to ",
                    kLargestHead, ", got ", cache.sym_size(3));
    if (!fresh.at(i).defined()) continue;
    kv_cache::check_value(check, names, cache, problem.scales.at(i), fresh.at(i));
    check.shape(names.value, fresh.at(i),
                {query.sym_size(0), query.sym_size(1), cache.sym_size(2), cache.sym_size(3)});
  }
  const c10::SymInt heads = k_cache.sym_size(2);
  check.dtype("v_cache", v_cache, k_cache.scalar_type());
  check.shape("v_cache", v_cache,
              {k_cache.sym_size(0), k_cache.sym_size(1), heads, v_cache.sym_size(3)});
  check.shape("query", query,
              {query.sym_size(0), query.sym_size(1), query.sym_size(2), k_cache.sym_size(3)});
  if (problem.positions.is_paged()) {
    check_table(check, problem);
  } else {
    kv_cache::check_batch(check, "query", k_cache, query);
  }
  TORCH_SYM_CHECK(heads.sym_ge(1), kOp, ": expected k_cache to have at least one head, got none");
  TORCH_SYM_CHECK((query.sym_size(2) % heads).sym_eq(0), kOp,
                  ": expected query to have a multiple of the cache's ", heads, " heads, got ",
                  query.sym_size(2));
  check_sinks(check, problem.sinks, query.sym_size(2));
  check_per_sequence(check, "input_pos", problem.positions.tensor, query);
  check_per_sequence(check, "first_pos", problem.first_pos, query);
  if (const Tensor& mask = problem.mask; mask.defined()) {
    check.dtype("key_mask", mask, at::kBool);
    TORCH_CHECK(mask.dim() == 2, kOp, ": expected key_mask to have shape [batch, positions], got ",
                mask.sym_sizes());
    check.shape("key_mask", mask, {query.sym_size(0), mask.sym_size(1)});
  }
}

void check_options(std::optional<double> scale, std::optional<int64_t> window, bool ring,
                   std::optional<double> softcap) {
  const auto is_finite = [](double x) { return std::isfinite(static_cast<float>(x)); };
  TORCH_CHECK(!scale || is_finite(*scale), kOp, ": expected a finite scale, got ",
              scale.value_or(0));
  TORCH_CHECK(!softcap || (is_finite(*softcap) && static_cast<float>(*softcap) > 0), kOp,
              ": expected a positive, finite softcap, got ", softcap.value_or(0));
  TORCH_CHECK(window.value_or(1) >= 1, kOp, ": expected a window of at least 1, got ",
              window.value_or(1));
  TORCH_CHECK(window || !ring, kOp, ": expected a window with ring=True, got None");
}

bool has_addressable_caches(const Problem& problem) {
  runtime::Launch launch(problem.query.device());
  const auto is_addressable = [&](const Tensor& tensor) {
    return launch.is_addressable(runtime::read(tensor, runtime::Layout::Strided));
  };
  const bool all = std::ranges::all_of(problem.keys, is_addressable) &&
                   std::ranges::all_of(problem.scales, is_addressable);
  launch.finish();
  return all;
}

// Those that a sequence reads or writes. The others may hold anything.
void check_blocks(const Problem& problem) {
  const Tensor& cache = problem.keys[0];
  const auto blocks = read_indices(problem.positions.block_table);
  const auto starts = read_indices(problem.positions.tensor);
  const auto firsts =
      problem.first_pos.defined() ? read_indices(problem.first_pos) : std::vector<int64_t>{0};
  const int64_t pages = problem.positions.block_table.size(1);
  for (int64_t sequence = 0; sequence < problem.batch(); ++sequence) {
    const int64_t start = starts[sequence % starts.size()];
    if (start == -1) continue;
    const int64_t first = std::clamp(firsts[sequence % firsts.size()],
                                     std::max<int64_t>(start - problem.window + 1, 0), start);
    for (int64_t page = first / cache.size(1); page * cache.size(1) < start + problem.tokens();
         ++page) {
      const int64_t block = blocks[sequence * pages + page % pages];
      TORCH_CHECK_INDEX(block >= 0 && block < cache.size(0), kOp,
                        ": expected block_table to name one of the cache's ", cache.size(0),
                        " blocks, got ", block, " for page ", page % pages, " of sequence ",
                        sequence);
    }
  }
}

// Checks the positions that the host can see. The kernel checks CUDA ones, which spares a wait,
// unless the cache must be staged: then the wait buys a copy of the filled part alone.
KeyRange find_keys(const Problem& problem) {
  const Tensor& given = problem.positions.tensor;
  const bool on_cpu = problem.query.is_cpu();
  if (on_cpu && problem.first_pos.defined()) {
    for (const int64_t first : read_indices(problem.first_pos)) {
      TORCH_CHECK_INDEX(first >= 0, kOp, ": expected first_pos of 0 or more, got ", first);
    }
  }
  const int64_t capacity = problem.capacity();
  const int64_t widest = std::min(capacity, problem.window + problem.tokens() - 1);
  if (given.defined() && !on_cpu && has_addressable_caches(problem)) return {{0, capacity}, widest};

  int64_t begin = INT64_MAX;
  int64_t end = 0;
  for (const int64_t start :
       given.defined() ? read_indices(given) : std::vector{problem.positions.start}) {
    const bool fits = start >= 0 && start <= problem.last_start();
    TORCH_CHECK_INDEX(fits || (given.defined() && (start == -1 || !on_cpu)), kOp,
                      ": expected input_pos to leave room for ", problem.tokens(),
                      " token(s) in a cache of ", capacity, " positions, got ", start);
    if (!fits) continue;
    begin = std::min(begin, std::max<int64_t>(start - problem.window + 1, 0));
    end = std::max(end, start + problem.tokens());
  }
  if (end == 0) return {{0, std::min<int64_t>(capacity, 1)}, 1};
  return {end > capacity ? runtime::Chunk{0, capacity} : runtime::Chunk{begin, end - begin},
          std::min(widest, end)};
}

void run(const Checker& check, const Problem& problem, const std::array<Tensor, 2>& fresh,
         const Tensor& result) {
  check.dimension("cache positions", problem.capacity());
  TORCH_CHECK(problem.query.size(2) <= 65536, kOp, ": expected at most 65536 query heads, got ",
              problem.query.size(2));
  const KeyRange keys = find_keys(problem);
  if (problem.positions.is_paged()) {
    check.dimension("blocks", problem.keys[0].size(0));
    check.dimension("elements in block_table", problem.positions.block_table.numel());
    if (problem.query.is_cpu() && problem.tokens() > 0) check_blocks(problem);
  }
  std::optional<kv_cache::Update> update;
  if (fresh[0].defined() && problem.textures == nullptr) {
    const at::TensorList scales =
        problem.scales[0].defined() ? at::TensorList(problem.scales) : at::TensorList();
    kv_cache::check_memory(check, problem.keys, scales,
                           {{"query", problem.query},
                            {"key", fresh[0]},
                            {"value", fresh[1]},
                            {"input_pos", problem.positions.tensor},
                            {"first_pos", problem.first_pos},
                            {"key_mask", problem.mask},
                            {"sinks", problem.sinks},
                            {"block_table", problem.positions.block_table}});
    update.emplace(problem.keys, fresh, scales, problem.positions);
    if (!has_addressable_caches(problem)) {
      update->run();
      update.reset();
    }
  }
  const auto tiled = choose_for_prompt(problem, keys, result);
  runtime::Launch launch(result.device());
  if (update) update->record(launch);
  if (problem.textures != nullptr)
    problem.textures->record_write(launch, fresh, problem.positions.start);
  if (result.numel() > 0) record_cached(launch, problem, keys, result, tiled);
  launch.finish();
}

// `Position` is a tensor or a SymInt.
template <bool kMeta, class Position>
Tensor attend(const Tensor& query, const Tensor& k_cache, const Tensor& v_cache, Position input_pos,
              const OptionalTensor& key, const OptionalTensor& value, std::optional<double> scale,
              std::optional<int64_t> window, bool ring, std::optional<double> softcap,
              const OptionalTensor& first_pos, const OptionalTensor& k_scales,
              const OptionalTensor& v_scales, const OptionalTensor& key_mask,
              const OptionalTensor& sinks, const OptionalTensor& block_table) {
  Problem problem{.query = query,
                  .keys = {k_cache, v_cache},
                  .mask = or_undefined(key_mask),
                  .sinks = or_undefined(sinks),
                  .cached = true,
                  .scales = {or_undefined(k_scales), or_undefined(v_scales)},
                  .positions = kv_cache::positions_from<kMeta>(input_pos, ring),
                  .first_pos = or_undefined(first_pos)};
  problem.positions.block_table = or_undefined(block_table);
  const std::array fresh{or_undefined(key), or_undefined(value)};
  return solve(std::move(problem), fresh, scale, window, softcap, kMeta);
}

template <class Position>
void define(torch::Library& m, const char* name, const char* position_type) {
  m.def(schema(
      name, "(Tensor query, Tensor(a!) k_cache, Tensor(b!) v_cache, ", position_type,
      " input_pos, *, Tensor? key=None, Tensor? value=None, float? scale=None, int? window=None, "
      "bool ring=False, float? softcap=None, Tensor? first_pos=None, Tensor(c!)? k_scales=None, "
      "Tensor(d!)? v_scales=None, Tensor? key_mask=None, Tensor? sinks=None, Tensor? "
      "block_table=None) -> Tensor"));
  implement<&attend<false, Position>, &attend<true, Position>>(m, name);
  m.impl(name, c10::DispatchKey::ADInplaceOrView, bump_versions());
}

}  // namespace

void check_sinks(const Checker& check, const Tensor& sinks, const c10::SymInt& heads) {
  if (!sinks.defined()) return;
  check.floating("sinks", sinks);
  check.shape("sinks", sinks, {heads});
}

Tensor solve(Problem problem, const std::array<Tensor, 2>& fresh, std::optional<double> scale,
             std::optional<int64_t> window, std::optional<double> softcap, bool shapes_only) {
  const Tensor& query = problem.query;
  const bool ring = problem.positions.ring;
  const Checker check(kOp, "query", query);
  check_shapes(check, problem, fresh);
  check_options(scale, window, ring, softcap);
  const std::array sizes{query.sym_size(0), query.sym_size(1), query.sym_size(2),
                         problem.keys[1].sym_size(3)};
  if (shapes_only) return at::empty_symint(sizes, query.options());

  TORCH_CHECK(!ring || window <= problem.capacity() - problem.tokens() + 1, kOp,
              ": expected a ring of at least window + seq - 1 positions, got ", problem.capacity(),
              " for a window of ", window.value_or(0), " and ", problem.tokens(),
              " token(s); pass fewer tokens at a time");
  if (Tensor& table = problem.positions.block_table; table.defined() && table.dtype() != at::kInt)
    table = readable(table).clamp(INT32_MIN, INT32_MAX).to(at::kInt);
  problem.positions.fault = "cached_attention: input_pos {} does not fit a cache of {} positions";
  problem.softcap = softcap.value_or(0);
  problem.window = std::min(window.value_or(INT64_MAX), problem.capacity());
  problem.scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  Tensor result = interop::empty_beside(query, C10_AS_INTARRAYREF_SLOW(sizes), query.scalar_type());
  run(check, problem, fresh, result);
  return result;
}

// Tensor positions come first, or the int overload would swallow a one-element tensor.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  define<const Tensor&>(m, "cached_attention.tensor", "Tensor");
  define<c10::SymInt>(m, kOp, "SymInt");
}

}  // namespace gpuops::ops::attention
