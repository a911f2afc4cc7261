// Schemas and checks of kv_cache_update.
#include "ops/kv_cache_update.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "ops/resident.h"

namespace gpuops::ops::kv_cache {
namespace {

constexpr const char* kOp = "kv_cache_update";

void check_pair(const Checker& check, const Tensor& cache, const Tensor& value,
                const Tensor& positions) {
  check.tensor("cache", cache);
  TORCH_CHECK(cache.dim() == 4, kOp,
              ": expected cache to have shape [max_batch, max_seq, heads, dim], got ",
              cache.sym_sizes());
  TORCH_CHECK(cache.element_size() <= 8 && !cache.is_quantized(), kOp,
              ": expected cache to have elements of 1, 2, 4 or 8 bytes, got ",
              dtype_name(cache.scalar_type()));
  check.dtype("value", value, cache.scalar_type());
  TORCH_CHECK(value.dim() == 4, kOp,
              ": expected value to have shape [batch, seq, heads, dim], got ", value.sym_sizes());
  const c10::SymInt batch = value.sym_size(0);
  check.shape("value", value, {batch, value.sym_size(1), cache.sym_size(2), cache.sym_size(3)});
  TORCH_SYM_CHECK(batch.sym_le(cache.sym_size(0)), kOp,
                  ": expected value to have a batch of at most ", cache.sym_size(0),
                  ", the cache's, got ", batch);
  if (!positions.defined()) return;
  check.index("input_pos", positions);
  TORCH_CHECK(positions.dim() <= 2, kOp,
              ": expected input_pos to have shape [], [batch] or [batch, seq], got ",
              positions.sym_sizes());
  check.shape("input_pos", positions, value.sym_sizes().slice(0, positions.dim()));
}

Checker check_shapes(at::TensorList caches, at::TensorList values, const Tensor& positions) {
  TORCH_CHECK(!caches.empty() && caches.size() == values.size(), kOp,
              ": expected one value for each cache, and at least one, got ", caches.size(),
              " caches and ", values.size(), " values");
  const Checker check(kOp, "cache", caches.front());
  for (size_t i = 0; i < caches.size(); ++i) check_pair(check, caches[i], values[i], positions);
  return check;
}

void check_memory(const Checker& check, at::TensorList caches, at::TensorList values,
                  const Positions& positions) {
  for (size_t i = 0; i < caches.size(); ++i) {
    const Tensor& cache = caches[i];
    check.writable("cache", cache);
    check.dimension("elements in a token", cache.size(2) * cache.size(3));
    if (positions.tensor.defined()) check.dimension("cache positions", cache.size(1));
    check.disjoint("cache", cache, "input_pos", positions.tensor);
    for (const Tensor& value : values) check.disjoint("cache", cache, "value", value);
    for (const Tensor& other : caches.slice(0, i)) {
      check.disjoint("cache", cache, "another cache", other);
    }
  }
}

void check_positions(at::TensorList caches, at::TensorList values, const Positions& positions) {
  const bool given = positions.tensor.defined();
  std::vector<int64_t> known;  // the kernel checks CUDA positions, to avoid a wait
  if (!given) known = {positions.start};
  if (given && positions.tensor.is_cpu()) known = read_indices(positions.tensor);
  for (size_t i = 0; i < caches.size(); ++i) {
    const int64_t capacity = caches[i].size(1);
    const int64_t tokens = values[i].size(1);
    TORCH_CHECK_INDEX(!positions.ring || capacity > 0 || tokens == 0, kOp,
                      ": expected a cache with at least one position, got none");
    for (const int64_t position : known) {
      TORCH_CHECK_INDEX((given && position == -1) || positions.fits(position, tokens, capacity),
                        kOp, ": expected input_pos to leave room for ",
                        positions.run_length(tokens), " token(s) in a cache of ", capacity,
                        " positions, got ", position);
    }
  }
}

template <bool kMeta>
void update(at::TensorList caches, at::TensorList values, const Positions& positions) {
  const Checker check = check_shapes(caches, values, positions.tensor);
  if (kMeta) return;
  check_memory(check, caches, values, positions);
  check_positions(caches, values, positions);
  launch_update(caches, values, positions);
}

// `Tensors` is one tensor or a list.
template <bool kMeta, class Tensors>
void at_tensor(Tensors cache, Tensors value, const Tensor& input_pos, bool ring) {
  update<kMeta>(cache, value, {.tensor = input_pos, .ring = ring});
}

// Tracing must not look at the position, or each new one would recompile.
template <bool kMeta, class Tensors>
void at_int(Tensors cache, Tensors value, c10::SymInt input_pos, bool ring) {
  update<kMeta>(cache, value, {.start = kMeta ? 0 : input_pos.expect_int(), .ring = ring});
}

// TorchScript does not see that `Tensor(a!)[]` writes the list's elements, and would drop the call
// or move reads across it. It takes the first overload that fits, so it is given a twin without
// annotations, of which it assumes the worst. The twin calls the real overload.
void define_script_twin(const std::string& overload, const std::string& position_type) {
  const auto call_real_overload = [overload](torch::jit::Stack& stack) {
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("gpuops::kv_cache_update", overload.c_str())
        .callBoxed(stack);
  };
  torch::jit::registerOperator(
      {"gpuops::kv_cache_update.script_" + overload + "(Tensor[] cache, Tensor[] value, " +
           position_type + " input_pos, *, bool ring=False) -> ()",
       torch::jit::Operation(call_real_overload), c10::AliasAnalysisKind::CONSERVATIVE});
}

}  // namespace

// Tensor positions come first, or an int overload would swallow a one-element tensor.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  define_script_twin("list_tensor", "Tensor");
  define_script_twin("list", "int");
  const auto define = [&](const std::string& name, const char* parameters, auto* kernel,
                          auto* meta) {
    m.def((name + "(" + parameters + ", *, bool ring=False) -> ()").c_str());
    implement(m, name.c_str(), kernel, meta);
    m.impl(name.c_str(), c10::DispatchKey::ADInplaceOrView, bump_versions());
  };
  using One = const Tensor&;
  using Many = at::TensorList;
  define("kv_cache_update.tensor", "Tensor(a!) cache, Tensor value, Tensor input_pos",
         &at_tensor<false, One>, &at_tensor<true, One>);
  define("kv_cache_update.list_tensor", "Tensor(a!)[] cache, Tensor[] value, Tensor input_pos",
         &at_tensor<false, Many>, &at_tensor<true, Many>);
  define("kv_cache_update", "Tensor(a!) cache, Tensor value, SymInt input_pos", &at_int<false, One>,
         &at_int<true, One>);
  define("kv_cache_update.list", "Tensor(a!)[] cache, Tensor[] value, SymInt input_pos",
         &at_int<false, Many>, &at_int<true, Many>);
}

}  // namespace gpuops::ops::kv_cache
