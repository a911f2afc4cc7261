// Chooses attention's kernels. See shaders/attention/problem.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/attention/parameters.h"

namespace gpuops::ops::attention {

namespace shader = shaders::attention;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

struct Shape {
  uint32_t type;  // of the query
  uint32_t key_type;
  uint32_t mask_type = ABSENT;
  uint32_t sink_type = ABSENT;
  int64_t sequences;
  int64_t heads;  // of the keys
  int64_t group;  // query heads for each
  int64_t queries;
  int64_t keys;  // at least the count of any one sequence
  int64_t k_dim;
  int64_t v_dim;
  bool dropout;
  bool cached;
  bool capped;
  bool whole_vectors = true;  // in every row of the keys and values
  bool short_strides = true;  // those between their rows fit 32 bits
  int64_t page = 0;           // the slots in a block, if the cache is paged
  std::string_view textures;  // the variant of the kernels that read such a cache

  int64_t query_heads() const { return heads * group; }
  int64_t dim() const { return std::max(k_dim, v_dim); }
  int64_t own_rows(uint32_t pass) const { return pass == shader::KEY_GRADIENTS ? keys : queries; }
  int64_t other_rows(uint32_t pass) const { return pass == shader::KEY_GRADIENTS ? queries : keys; }
  // In bytes. See attention_gather.comp.
  int64_t gathered_row(uint32_t copy_type, int64_t items) const {
    return round_up(items, 16 / item_bytes(key_type)) * item_bytes(copy_type);
  }

  shader::Constants constants(const DeviceInfo& device) const {
    return {.TYPE = type,
            .KEY_TYPE = key_type,
            .K_DIM = k_dim,
            .V_DIM = v_dim,
            .MASK_TYPE = mask_type,
            .CACHED = cached,
            .CAPPED = capped,
            .DROPOUT = dropout,
            .FEW_REGISTERS = device.tuning.few_registers,
            .SOFTWARE = device.tuning.few_cores,
            .SINK_TYPE = sink_type};
  }
};

struct Work {
  Kernel kernel;
  int64_t groups;
  double group_flops;
};

// 1 allows KHR matrices, and 2 NVIDIA's conversions too. A subgroup keeps whole heads in registers.
inline int64_t allowed_extensions(const DeviceInfo& device) {
  const bool suited = !device.tuning.slow_matrices && !device.tuning.few_registers;
  return tuned("attention.extensions", suited ? 2 : 0);
}

// float32 stays float32, and floating keys are not rounded to the query's type.
inline std::optional<MatrixShape> find_matrices(const DeviceInfo& device, const Shape& shape,
                                                uint32_t element) {
  const auto found = matrices_of(device, element);
  const bool usable = found && shape.type != FLOAT32 && allowed_extensions(device) > 0 &&
                      (shape.key_type == shape.type || shape.key_type == INT8) &&
                      std::max({found->m, found->n, found->k}) <= device.subgroup_size;
  return usable ? found : std::nullopt;
}

// Many queries. See tiles.glsl.

// Cuts a head, padded to a multiple of `unit`, into the fewest equal slices of at most `widest`.
inline void slice_head(Kernel& kernel, int64_t dim, int64_t unit, int64_t widest) {
  const int64_t slices = ceil_div(round_up(dim, unit), tuned("attention.slice", widest));
  kernel.SLICE = round_up(ceil_div(dim, slices), unit);
  kernel.DIM = slices * kernel.SLICE;
}

inline std::string_view matrix_variant(uint32_t type, uint32_t element, bool converts) {
  if (element != type) return converts ? "nv2_scaled" : "scaled";
  if (!converts) return variant_for(type);
  return type == FLOAT16 ? "nv2_float16" : "nv2_bfloat16";
}

inline void plan_steps(Kernel& kernel, const DeviceInfo& device, uint32_t pass, int64_t dim,
                       bool converts) {
  const bool forward = pass == shader::FORWARD;
  const bool is_long = pass == shader::KEY_GRADIENTS && dim <= 64 && kernel.THREADS >= 64;
  kernel.STEP = tuned("attention.step", is_long ? 64 : 32);
  const int64_t block = forward ? u32(kernel.STEP) : dim <= 64 ? 32 : 16;
  kernel.BLOCK = device.tuning.slow_compiler ? u32(kernel.SHAPE_N) : block;
  // Two blocks to a step save a fifth of the time, in the registers that a prefetch would take.
  if (converts && forward && dim == 128 && !kernel.SCALED && device.max_shared_bytes >= 48 * kKiB) {
    kernel.STEP = tuned("attention.step", 64);
    kernel.PREFETCH = false;
  }
}

inline std::optional<Kernel> plan_matrix_tiles(const DeviceInfo& device, const Shape& shape,
                                               uint32_t pass) {
  const uint32_t element =
      operands_for(device, shape.type).value_or(Operands{{}, shape.type}).element;
  const auto matrices = find_matrices(device, shape, element);
  if (!matrices || matrices->n != matrices->k ||
      matrices->m * matrices->n > 8 * device.subgroup_size) {
    return std::nullopt;
  }
  const bool converts = device.features.cooperative_matrix2 && allowed_extensions(device) >= 2;
  const bool forward = pass == shader::FORWARD;
  const int64_t dim = round_up(shape.dim(), 32);
  // AMD's operands take twice the registers of NVIDIA's.
  if (!converts && !forward && dim > 128) return std::nullopt;
  const int64_t part = tuned("attention.part", dim > 256 ? 128 : dim);
  if (element != shape.type && part < dim) return std::nullopt;

  const std::string_view variant = matrix_variant(shape.type, element, converts);
  Kernel kernel =
      with_matrices(shader::attention_tiles_khr(shape.constants(device), variant), *matrices);
  const int64_t subgroups = 4;
  kernel.SCALED = element != shape.type;
  kernel.KEY_TYPE = shape.type;
  kernel.THREADS = subgroups * device.subgroup_size;
  kernel.TILE = subgroups * matrices->m;
  const bool two_results = pass == shader::KEY_GRADIENTS;
  const bool crowded = dim > (converts ? 128 : 64);
  kernel.PREFETCH = !crowded;
  plan_steps(kernel, device, pass, dim, converts);
  slice_head(kernel, dim, 32, two_results && crowded ? 64 : 128);
  kernel.PART = u32(kernel.DIM);
  if (part < dim) {
    kernel.PART = part;
    kernel.STEP = tuned("attention.step", converts ? 64 : 32);
    kernel.BLOCK = u32(kernel.STEP);
    kernel.PREFETCH = false;
    slice_head(kernel, dim, part, converts && !two_results ? 256 : 128);
  }
  // The same for both backward passes.
  const int64_t lines = std::max<int64_t>(dim <= 64 && !forward ? 128 : 64, 2 * kernel.STEP);
  if (lines * (2 * kernel.PART + 16) + 12 * kKiB > device.max_shared_bytes) return std::nullopt;
  return kernel;
}

inline Kernel plan_portable_tiles(const DeviceInfo& device, const Shape& shape, uint32_t pass) {
  const vulkan::Tuning& tuning = device.tuning;
  const bool roomy = device.max_threads >= 256 && device.max_shared_bytes >= 40 * kKiB &&
                     !tuning.few_registers && !tuning.slow_compiler;
  const int64_t dim = round_up(shape.dim(), 32);
  const int64_t results = pass == shader::KEY_GRADIENTS ? 2 : 1;
  Kernel kernel = shader::attention_tiles(shape.constants(device));
  if (shape.key_type == INT8) kernel.KEY_TYPE = FLOAT32;
  kernel.STEP = tuned("attention.step", roomy && dim % 64 == 0 ? 64 : 32);
  kernel.TILE = tuned("attention.tile", roomy ? 64 : 32);
  // More rows spare shared memory, as far as their results fit the registers.
  const int64_t room = !tuning.few_registers ? 128 : shape.dropout ? 16 : 32;
  const int64_t row_words = results * dim / kernel.STEP * 4;
  const bool wide_gradients = shape.type == FLOAT32 && pass != shader::FORWARD;
  const bool fits_eight = roomy && kernel.STEP == 64 && row_words <= (wide_gradients ? 4 : 8);
  kernel.ROWS = tuned("attention.rows", tuning.few_registers ? room / 16 : fits_eight ? 8 : 4);
  kernel.LANES = kernel.STEP / 4;
  kernel.THREADS = kernel.TILE / kernel.ROWS * kernel.LANES;
  kernel.UNROLLED_QUADS = roomy ? 4 : 1;
  slice_head(kernel, dim, kernel.STEP, room / (4 * results * kernel.ROWS) * kernel.STEP);
  return kernel;
}

struct TilePlan : Work {
  int64_t tiles;  // of one head
  int64_t band;
  bool fits_loops;  // of a driver that cuts long ones short
};

inline Kernel plan_tiled_kernel(const DeviceInfo& device, const Shape& shape, uint32_t pass) {
  const auto on_matrices = plan_matrix_tiles(device, shape, pass);
  Kernel kernel = on_matrices ? *on_matrices : plan_portable_tiles(device, shape, pass);
  kernel.PASS = pass;
  return kernel;
}

// The kernel is that one, or one of its rivals.
inline TilePlan plan_tiles(const DeviceInfo& device, const Shape& shape, const Kernel& kernel) {
  const uint32_t pass = kernel.PASS;
  const bool owns_keys = pass == shader::KEY_GRADIENTS;
  const int64_t heads = shape.sequences * (owns_keys ? shape.heads : shape.query_heads());
  const int64_t tiles = ceil_div(shape.own_rows(pass), kernel.TILE);
  const int64_t steps =
      ceil_div(shape.other_rows(pass), kernel.STEP) * (owns_keys ? shape.group : 1);
  const int64_t columns =
      (pass == shader::FORWARD ? 1 : 2) * kernel.DIM + (owns_keys ? 2 : 1) * kernel.SLICE;
  // About what a head adds to the rows that running workgroups read.
  const int64_t head_bytes = steps * kernel.STEP * 2 * kernel.DIM * item_bytes(kernel.KEY_TYPE) /
                             (owns_keys ? 1 : shape.group);
  const int64_t bands =
      ceil_div(heads * (head_bytes + 1), tuned("attention.band_bytes", 24 * kMiB));
  return {{kernel, heads * tiles * (kernel.DIM / kernel.SLICE),
           static_cast<double>(steps * 2 * columns * kernel.TILE * kernel.STEP)},
          tiles,
          ceil_div(heads, std::max<int64_t>(bands, 1)),
          !device.tuning.short_loops || steps * (columns / 3 + 8) <= 65535};
}

inline Work plan_mask_ranges(const DeviceInfo& device, const Shape& shape, const TilePlan& tiled,
                             int64_t planes) {
  const Kernel kernel = shader::attention_mask_ranges(
      {.THREADS = workgroup_size(device, 512, device.tuning.widest_group),
       .MASK_TYPE = shape.mask_type,
       .CACHED = shape.cached,
       .FEW_REGISTERS = device.tuning.few_registers,
       .TILE = tiled.kernel.TILE,
       .SINK_TYPE = shape.sink_type});
  // An element costs about as much as this many operations of a product.
  return {kernel, planes * tiled.tiles,
          256.0 * static_cast<double>(kernel.TILE * shape.other_rows(tiled.kernel.PASS))};
}

// Whether the call is a prompt, which takes the tiled kernel through a copy of its keys.
inline bool is_gathered(const DeviceInfo& device, const Shape& shape) {
  if (shape.queries < tuned("attention.least_tokens", 32)) return false;
  const TilePlan plan =
      plan_tiles(device, shape, plan_tiled_kernel(device, shape, shader::FORWARD));
  const uint32_t type = plan.kernel.KEY_TYPE;
  const uint64_t bytes = shape.heads * shape.keys * shape.gathered_row(type, shape.dim());
  const bool fits =
      plan.fits_loops && bytes <= std::min<uint64_t>(kGiB, device.max_allocation_bytes / 2);
  return fits;
}

inline Work plan_gather(const DeviceInfo& device, const Shape& shape, uint32_t copy_type) {
  Kernel kernel = shader::attention_gather(shape.constants(device), shape.textures);
  kernel.PAGE = shape.page;
  kernel.THREADS = workgroup_size(device, 256);
  kernel.TYPE = copy_type;
  kernel.MASK_TYPE = ABSENT;
  kernel.SINK_TYPE = ABSENT;
  kernel.CAPPED = false;
  kernel.WHOLE_VECTORS = shape.whole_vectors;
  kernel.LANES = ceil_div(shape.dim() * item_bytes(shape.key_type), 16);
  return {kernel,
          shape.sequences * shape.heads * ceil_div(shape.keys, kernel.THREADS / kernel.LANES),
          4096.0 * kernel.THREADS};
}

// A few queries, whose kernels read the keys where they lie. See splits.glsl.

struct DecodePlan : Work {
  int64_t splits;
  int64_t sharers;
  int64_t merging_groups;
};

// Splits the keys until `filling` workgroups fill a GPU, if each split gets `least_steps`.
inline DecodePlan split_keys(const DeviceInfo& device, const Shape& shape, const Kernel& kernel,
                             int64_t groups, int64_t least_steps, int64_t filling) {
  const int64_t steps = ceil_div(shape.keys, kernel.STEP);
  // Merging costs a dispatch.
  int64_t wanted = shape.keys <= 128 ? 1 : std::min(filling / groups, steps / least_steps);
  if (device.tuning.few_cores) wanted = device.tuning.short_loops ? ceil_div(steps, 1024) : 1;
  const int64_t splits = tuned("attention.splits", std::max<int64_t>(wanted, 1));
  // One thread can merge a few, and then a graph spares their dispatch.
  const int64_t sharers =
      kernel.shader == shader::attention_decode.name && splits <= 16
          ? 1
          : std::min<int64_t>(std::bit_ceil(u32(ceil_div(splits, 4))), kernel.THREADS);
  const int64_t rows = shape.sequences * shape.query_heads() * shape.queries;
  // Without matrices, or bound by memory, each item counts for more than its two operations.
  const double flops = 16.0 * static_cast<double>(rows * shape.keys) *
                       static_cast<double>(shape.k_dim + shape.v_dim);
  return {{kernel, groups * splits, flops / static_cast<double>(groups * splits)},
          splits,
          sharers,
          rows * ceil_div(ceil_div(shape.v_dim, 4), kernel.THREADS / sharers)};
}

// Plain arithmetic cannot keep up with the fastest memory, so decoding uses matrices too.
inline std::optional<DecodePlan> plan_matrix_decoding(const DeviceInfo& device,
                                                      const Shape& shape) {
  const uint32_t element = shape.key_type == BFLOAT16 ? BFLOAT16 : FLOAT16;
  const auto matrices = find_matrices(device, shape, element);
  const int64_t dim = round_up(shape.dim(), 32);
  // Larger heads would not stay in registers.
  if (!matrices || !shape.whole_vectors || !shape.short_strides || !shape.textures.empty() ||
      dim > 128 || (device.subgroup_size + 16) * (2 * dim + 128) > device.max_shared_bytes) {
    return std::nullopt;
  }
  const int64_t token_units = ceil_div(shape.group, tuned("attention.shared_heads", matrices->m));
  Kernel kernel = shader::attention_decode_khr(shape.constants(device), variant_for(element));
  kernel.PAGE = shape.page;
  kernel.THREADS = device.subgroup_size;
  kernel.STEP = device.subgroup_size;
  kernel.ROWS = ceil_div(shape.group, token_units);
  // AMD's operands take twice the registers of NVIDIA's.
  const bool crowded = device.subgroup_size > 32 && kernel.ROWS > 4;
  kernel.PREFETCH = (shape.key_type == INT8 && !crowded) || shape.k_dim + shape.v_dim <= 128;
  return split_keys(device, shape, with_matrices(kernel, *matrices),
                    shape.sequences * shape.queries * shape.heads * token_units, 2, 1024);
}

// Whether the time is that of a few loads in turn, even if each query head reads the keys itself.
// Many workgroups with short code are then quickest.
inline bool is_brief(const DeviceInfo& device, const Shape& shape) {
  const int64_t tokens = shape.sequences * shape.queries;
  const int64_t bytes = tokens * shape.query_heads() * shape.keys * (shape.k_dim + shape.v_dim) *
                        item_bytes(shape.key_type);
  return !device.tuning.few_cores && tokens <= 2 && shape.keys > 128 &&
         bytes <= device.cores * (256 * kKiB);
}

inline DecodePlan plan_decoding(const DeviceInfo& device, const Shape& shape) {
  const bool brief = is_brief(device, shape);
  if (const auto on_matrices = plan_matrix_decoding(device, shape); on_matrices && !brief)
    return *on_matrices;
  const bool few_cores = device.tuning.few_cores;
  const bool few_registers = device.tuning.few_registers;
  const bool codes = shape.key_type == INT8;
  // A thread's share of the heads, and of their results, must stay in registers.
  const uint32_t lanes = std::min(std::bit_ceil(u32(ceil_div(shape.dim(), codes ? 16 : 8))),
                                  device.features.full_subgroups ? device.subgroup_size : 1);
  const int64_t items =
      std::max<int64_t>(ceil_div(shape.dim(), lanes), few_registers && codes ? 16 : 1);
  const int64_t most_rows = std::clamp<int64_t>((few_registers ? 32 : 64) / items, 1, 4);
  const int64_t token_units =
      ceil_div(shape.group, tuned("attention.shared_heads", brief ? 1 : most_rows));
  const uint32_t room = std::bit_floor(u32(12 * kKiB / (round_up(shape.v_dim, 4) * 4 + 32)));
  const uint32_t teams = std::min(workgroup_size(device, few_cores ? 32 : 128) / lanes, room);
  const uint32_t units =
      brief ? 1 : std::min(std::bit_ceil(u32(shape.queries * token_units)), teams);
  const bool one_key = few_cores || few_registers || lanes == 1 || !shape.whole_vectors;
  Kernel kernel = shader::attention_decode(shape.constants(device), shape.textures);
  kernel.PAGE = shape.page;
  kernel.THREADS = teams * lanes;
  kernel.WHOLE_VECTORS = shape.whole_vectors;
  kernel.ROWS = ceil_div(shape.group, token_units);
  kernel.LANES = lanes;
  kernel.full_subgroups = lanes > 1;
  kernel.PREFETCH = !few_registers;
  kernel.WAYS = teams / units;
  kernel.STEP = kernel.WAYS * (one_key ? 1 : codes ? 4 : 2);
  return split_keys(device, shape, kernel,
                    shape.sequences * shape.heads * ceil_div(shape.queries * token_units, units),
                    brief ? 2 : 8, brief ? 2 * int64_t{device.cores} : 512);
}

}  // namespace gpuops::ops::attention
