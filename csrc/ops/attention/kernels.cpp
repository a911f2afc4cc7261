// Chooses and dispatches cached_attention's kernels. See shaders/attention/attention.glsl.
#include <algorithm>
#include <bit>

#include "ops/attention/op.h"
#include "ops/khr_product.h"

namespace gpuops::ops::attention {
namespace {

using bridge::Address;
using bridge::Kernel;
using bridge::Layout;
using bridge::tuned;
using bridge::View;

constexpr const char* kStartFault =
    "cached_attention: input_pos {} does not fit a cache of {} positions";
constexpr const char* kFirstFault =
    "cached_attention: first_pos {} is outside a cache of {} positions";
constexpr uint32_t kInt8 = 4;
constexpr int64_t kGatherBudget = 512 * kMiB;

struct Heads {
  Address address = 0;
  std::array<uint64_t, 4> strides{};

  bool has_whole_vectors(int64_t dim, int64_t item_size) const {
    return (address | strides[0] | strides[1] | strides[2] | dim * item_size) % 16 == 0 &&
           std::cmp_equal(strides[3], item_size);
  }
};

struct Indices {
  Address address;
  uint32_t stride;
  uint32_t item_bytes;
  int64_t otherwise;
};

struct Constants {
  Indices starts;
  Indices firsts;
  std::array<Heads, 2> caches;
  std::array<Heads, 2> scales;
  Address start_fault;
  Address first_fault;
  int64_t last_start;
  uint32_t capacity;
  uint32_t window;
};

struct Parameters {
  Address constants;
  Heads q;
  Address result;
  Address k_gathered;
  Address v_gathered;
  uint32_t first_sequence;
  uint32_t first_token;
  uint32_t sequences;
  uint32_t tokens;
  uint32_t heads;
  uint32_t group;
  uint32_t gathered;
  uint32_t splits;
  float scale;
  float softcap;
};

// The KHR matrices of one type, if the device has them and the build their shader.
struct Matrices {
  std::string_view shader;
  vulkan::MatrixShape shape;

  Kernel kernel(const bridge::DeviceInfo& device, uint32_t subgroups) const {
    Kernel made{shader, subgroups * device.subgroup_size};
    made.set_from(10, {shape.m, shape.n, shape.k, !device.is_software()});
    return made;
  }
};

// 1 allows KHR matrices, and 2 NV2's too. Lavapipe's are slower than its arithmetic.
int64_t allowed_extensions(const bridge::DeviceInfo& device) {
  return tuned("attention.extensions", device.is_software() ? 0 : 2);
}

// float32 stays float32, and a cache is not rounded to the query's type.
std::optional<Matrices> find_matrices(const bridge::DeviceInfo& device, const Problem& problem,
                                      Matrices matrices) {
  const at::ScalarType type = problem.query.scalar_type();
  const vulkan::MatrixShape shape = matrices.shape;
  const bool usable = type != at::kFloat &&
                      (problem.caches[0].scalar_type() == type || problem.scales[0].defined()) &&
                      problem.caches[1].size(3) % 8 == 0 && allowed_extensions(device) > 0 &&
                      can_run_khr(device, matrices.shader, shape) &&
                      std::max({shape.m, shape.n, shape.k}) <= device.subgroup_size;
  return usable ? std::optional(matrices) : std::nullopt;
}

struct MatrixPlan {
  Kernel kernel;
  uint32_t tile_keys;
  uint32_t tile_tokens;
};

std::optional<MatrixPlan> plan_prompt(const bridge::DeviceInfo& device, const Problem& problem) {
  if (problem.tokens() < tuned("attention.least_tokens", 32)) return std::nullopt;
  const bool half = problem.query.scalar_type() == at::kHalf;
  const auto khr = find_matrices(device, problem,
                                 half ? Matrices{"attention_khr_float16", device.float16_shape}
                                      : Matrices{"attention_khr_bfloat16", device.bfloat16_shape});
  if (!khr) return std::nullopt;
  const std::string_view nv2 = half ? "attention_nv2_float16" : "attention_nv2_bfloat16";
  if (!device.features.cooperative_matrix2 || allowed_extensions(device) < 2 ||
      !bridge::is_built(nv2)) {
    return MatrixPlan{khr->kernel(device, 4), 32, 4 * khr->shape.m};
  }
  MatrixPlan plan{{nv2, 128}, 32, 64};
  // The compiler overlaps loads and products only within an unrolled stretch. Four steps gain
  // another 3%, but take twice as long to compile.
  plan.kernel.set_from(10, {u32(tuned("attention.unroll", 2))});
  return plan;
}

class Attender {
 public:
  Attender(bridge::Launch& launch, const Problem& problem, Reach reach)
      : launch_(launch),
        device_(launch.device()),
        problem_(problem),
        reach_(reach),
        k_dim_(problem.caches[0].size(3)),
        v_dim_(problem.caches[1].size(3)) {}

  void run(const Tensor& result) {
    const View query = bridge::read(problem_.query, Layout::Strided);
    const View out = bridge::write(result);
    const int64_t heads = problem_.caches[0].size(2);
    Parameters p{.constants = bind_constants(),
                 .heads = u32(heads),
                 .group = u32(query.sizes[2] / heads),
                 .splits = 1,
                 .scale = static_cast<float>(problem_.scale),
                 .softcap = static_cast<float>(problem_.softcap)};
    const int64_t rows = problem_.batch() * problem_.tokens();
    int64_t max_rows = std::max<int64_t>(1, (1 << 22) / query.sizes[2]);
    const std::optional<MatrixPlan> matrices = prepare_matrices(p, max_rows);

    const auto attend_box = [&](const View& box, int64_t sequence, int64_t token) {
      p.q = bind(box);
      p.result =
          launch_.dense(out.narrow(0, sequence, box.sizes[0]).narrow(1, token, box.sizes[1]));
      p.first_sequence = u32(sequence);
      p.first_token = u32(token);
      p.sequences = u32(box.sizes[0]);
      p.tokens = u32(box.sizes[1]);
      const bool whole_query = p.q.has_whole_vectors(k_dim_, box.item_size);
      if (p.tokens == 1) p.q.strides[1] = k_dim_ * box.item_size;
      // A tensor layout needs lines that follow each other, at 32-bit offsets.
      const auto token_bytes = static_cast<int64_t>(p.q.strides[1]);
      if (matrices && whole_query && token_bytes >= k_dim_ * box.item_size &&
          token_bytes < 8 * kMiB) {
        dispatch_matrices(*matrices, p);
      } else if (const auto decoding = whole_query ? decoding_matrices() : std::nullopt) {
        dispatch_decoding(*decoding, p);
      } else {
        dispatch_teams(p, whole_query && whole_vectors_);
      }
    };
    const double flops = 2.0 * static_cast<double>(rows * query.sizes[2]) *
                         static_cast<double>(reach_.longest * (k_dim_ + v_dim_));
    launch_.for_token_boxes(query, {query, out}, attend_box,
                            {.max_rows = max_rows, .flops = matrices ? flops : 2 * flops});
  }

 private:
  Heads bind(const View& view) {
    const bridge::Strided bound = launch_.strided(view);
    Heads heads{bound.address};
    for (int64_t d = 0; d < view.dim(); ++d) {
      if (view.sizes[d] > 1 || d == 3) heads.strides.at(d) = bound.strides[d] * view.item_size;
    }
    return heads;
  }

  // Only the slots within reach are bound, but kernels count from slot 0.
  Heads bind_cache(const Tensor& cache) {
    // Nothing is read then, but lavapipe loads even in a branch that no lane takes.
    if (!cache.defined() || reach_.slots.count == 0) return {launch_.scratch(16)};
    Heads heads = bind(bridge::read(cache, Layout::Strided)
                           .narrow(0, 0, problem_.batch())
                           .narrow(1, reach_.slots.first, reach_.slots.count));
    heads.address -= reach_.slots.first * heads.strides[1];
    return heads;
  }

  Indices bind_indices(const Tensor& indices, int64_t otherwise) {
    if (!indices.defined()) return {0, 0, 8, otherwise};
    const uint32_t item_bytes = u32(indices.element_size());
    return {launch_.dense(bridge::read(indices)), indices.dim() == 0 ? 0 : item_bytes, item_bytes,
            0};
  }

  Address bind_constants() {
    Constants constants{.starts = bind_indices(problem_.positions.tensor, problem_.positions.start),
                        .firsts = bind_indices(problem_.first_pos, 0),
                        .start_fault = launch_.fault_slot(kStartFault),
                        .first_fault = launch_.fault_slot(kFirstFault),
                        .last_start = problem_.last_start(),
                        .capacity = u32(problem_.capacity()),
                        .window = u32(problem_.window)};
    for (size_t i = 0; i < 2; ++i) {
      const Tensor& cache = problem_.caches.at(i);
      constants.caches.at(i) = bind_cache(cache);
      if (problem_.scales.at(i).defined())
        constants.scales.at(i) = bind_cache(problem_.scales.at(i));
      short_strides_ &=
          (constants.caches.at(i).strides[1] | constants.scales.at(i).strides[1]) <= UINT32_MAX;
      whole_vectors_ &=
          constants.caches.at(i).has_whole_vectors(cache.size(3), cache.element_size());
    }
    return launch_.constants(constants);
  }

  Kernel specialized(Kernel kernel, bool whole_vectors) const {
    kernel.set_from(1, {float_type(problem_.query), device_.features.native_half,
                        problem_.scales[0].defined() ? kInt8 : float_type(problem_.caches[0]),
                        u32(k_dim_), u32(v_dim_), whole_vectors, problem_.softcap != 0});
    return kernel;
  }

  // Makes room to gather as many sequences as the budget allows, and limits the chunks to those.
  std::optional<MatrixPlan> prepare_matrices(Parameters& p, int64_t& max_rows) {
    const std::optional<MatrixPlan> plan = plan_prompt(device_, problem_);
    if (!plan) return plan;
    const int64_t gathered = round_up<int64_t>(reach_.longest, plan->tile_keys);
    const int64_t k_bytes = gathered * p.heads * round_up<int64_t>(k_dim_, 32) * 2;
    const int64_t v_bytes = gathered * p.heads * round_up<int64_t>(v_dim_, 32) * 2;
    if (std::max(k_bytes, v_bytes) > kGiB) return std::nullopt;
    const int64_t sequences = std::clamp<int64_t>(
        tuned("attention.gather_bytes", kGatherBudget) / (k_bytes + v_bytes), 1, problem_.batch());
    max_rows = std::min(max_rows, sequences * problem_.tokens());
    p.gathered = u32(gathered);
    p.k_gathered = launch_.scratch(sequences * k_bytes);
    p.v_gathered = launch_.scratch(sequences * v_bytes);
    return plan;
  }

  void dispatch_matrices(const MatrixPlan& plan, const Parameters& p) {
    Kernel gather =
        specialized({"attention_gather", workgroup_size(device_, 256, 256)}, whole_vectors_);
    gather.set_from(8, {plan.tile_keys});
    const int64_t key_threads =
        round_up<int64_t>(std::max(k_dim_, v_dim_), 32) * problem_.caches[0].element_size() / 16;
    launch_.dispatch(gather, p,
                     int64_t{p.sequences} * p.heads *
                         ceil_div<int64_t>(p.gathered, gather.threads / key_threads));
    Kernel kernel = specialized(plan.kernel, true);
    kernel.set_from(3, {0});  // it reads the copy, whatever the caches hold
    kernel.set_from(8, {plan.tile_keys, plan.tile_tokens});
    launch_.dispatch(
        kernel, p, int64_t{p.sequences} * p.heads * p.group * ceil_div(p.tokens, plan.tile_tokens));
  }

  std::optional<Matrices> decoding_matrices() const {
    // Larger heads would not stay in registers. The kernel's strides between tokens have 32 bits.
    const int64_t dim = round_up<int64_t>(std::max(k_dim_, v_dim_), 32);
    if (!whole_vectors_ || !short_strides_ || dim > 128 ||
        (device_.subgroup_size + 16) * (2 * dim + 128) > device_.max_shared_bytes)
      return std::nullopt;
    const bool half = problem_.caches[0].scalar_type() != at::kBFloat16;
    return find_matrices(device_, problem_,
                         half ? Matrices{"attention_decode_khr_float16", device_.float16_shape}
                              : Matrices{"attention_decode_khr_bfloat16", device_.bfloat16_shape});
  }

  void dispatch_decoding(const Matrices& matrices, const Parameters& p) {
    const uint32_t token_units = ceil_div(p.group, matrices.shape.m);
    Kernel kernel = specialized(matrices.kernel(device_, 1), true);
    kernel.set_from(8, {ceil_div(p.group, token_units)});
    kernel.set_from(14, {problem_.scales[0].defined() || k_dim_ + v_dim_ <= 128});
    dispatch_splits(kernel, p, int64_t{p.sequences} * p.tokens * p.heads * token_units,
                    kernel.threads, 2, 1024);
  }

  void dispatch_teams(const Parameters& p, bool whole_vectors) {
    const bool software = device_.is_software();
    const int64_t dim = std::max(k_dim_, v_dim_);
    const int64_t item_size = problem_.caches[0].element_size();
    // A thread's share of the heads, and of their results, must stay in registers.
    const uint32_t lanes = std::min(
        std::bit_ceil(u32(ceil_div(dim, tuned("attention.items", item_size == 1 ? 16 : 8)))),
        device_.features.full_subgroups ? device_.subgroup_size : 1);
    const uint32_t most_rows = u32(std::clamp<int64_t>(64 / ceil_div<int64_t>(dim, lanes), 1, 4));
    const uint32_t token_units = ceil_div(p.group, most_rows);
    const uint32_t rows = ceil_div(p.group, token_units);
    const uint32_t keys = u32(tuned("attention.keys", software || lanes == 1 || !whole_vectors ? 1
                                                      : item_size == 1 ? 4
                                                                       : 2));
    const uint32_t room = std::bit_floor(u32(12 * kKiB / (round_up<int64_t>(v_dim_, 4) * 4 + 32)));
    const uint32_t teams =
        std::min(workgroup_size(device_, 128, software ? 32 : 128) / lanes, room);
    const uint32_t units = std::min(std::bit_ceil(p.tokens * token_units), teams);
    const uint32_t ways = teams / units;
    Kernel kernel = specialized({"attention", teams * lanes}, whole_vectors);
    kernel.set_from(8, {rows, 0, lanes, keys, ways});
    dispatch_splits(kernel, p,
                    int64_t{p.sequences} * p.heads * ceil_div(p.tokens * token_units, units),
                    int64_t{ways} * keys, 8, 512);
  }

  // Splits the keys until `filling` workgroups fill a GPU, if each split gets `least_steps`.
  void dispatch_splits(Kernel kernel, Parameters p, int64_t groups, int64_t step_keys,
                       int64_t least_steps, int64_t filling) {
    const bool software = device_.is_software();
    const int64_t steps = ceil_div(reach_.longest, step_keys);
    // Lavapipe 22 ends long loops early.
    const int64_t wanted = software ? ceil_div<int64_t>(steps, 1024)
                                    : std::min(tuned("attention.groups", filling) / groups,
                                               steps / tuned("attention.steps", least_steps));
    p.splits = u32(tuned("attention.splits", std::max<int64_t>(wanted, 1)));
    kernel.set_from(9, {p.splits > 1});
    if (p.splits == 1) {
      launch_.dispatch(kernel, p, groups);
      return;
    }
    const int64_t rows = int64_t{p.sequences} * p.tokens * p.heads * p.group;
    const int64_t quads = ceil_div<int64_t>(v_dim_, 4);
    p.k_gathered = launch_.scratch(rows * p.splits * 8);
    p.v_gathered = launch_.scratch(rows * p.splits * quads * 16);
    launch_.dispatch(kernel, p, groups * p.splits);
    const int64_t most_threads = software ? 64
                                 : p.splits * quads > 1024 && device_.max_shared_bytes >= 32 * kKiB
                                     ? 1024
                                     : 256;
    Kernel merge{"attention_merge", workgroup_size(device_, 1024, most_threads)};
    merge.set_from(1,
                   {float_type(problem_.query), device_.features.native_half, 0, 1, u32(v_dim_)});
    launch_.dispatch(merge, p, rows);
  }

  bridge::Launch& launch_;
  const bridge::DeviceInfo& device_;
  const Problem& problem_;
  Reach reach_;
  int64_t k_dim_;
  int64_t v_dim_;
  // Of both caches.
  bool whole_vectors_ = true;
  bool short_strides_ = true;
};

}  // namespace

void record(bridge::Launch& launch, const Problem& problem, Reach reach, const Tensor& result) {
  Attender(launch, problem, reach).run(result);
}

}  // namespace gpuops::ops::attention
