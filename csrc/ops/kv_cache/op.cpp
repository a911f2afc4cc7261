// Schemas and checks of kv_cache_update.
#include "ops/kv_cache/op.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "ops/checks.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops::kv_cache {
namespace {

constexpr const char* kOp = "kv_cache_update";

constexpr Names kNames{"cache", "value", "scales"};

void check_shapes(const Checker& check, const Tensor& cache, const Tensor& value,
                  const Tensor& scales, const Tensor& positions) {
  check_cache(check, kNames, cache, scales);
  check_value(check, kNames, cache, scales, value);
  check_batch(check, kNames.value, cache, value);
  if (!positions.defined()) return;
  check.index("input_pos", positions);
  TORCH_CHECK(positions.dim() <= 2, kOp,
              ": expected input_pos to have shape [], [batch] or [batch, seq], got ",
              positions.sym_sizes());
  check.shape("input_pos", positions, value.sym_sizes().slice(0, positions.dim()));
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
void update(at::TensorList caches, at::TensorList values,
            std::optional<at::TensorList> given_scales, const Positions& positions) {
  TORCH_CHECK(!caches.empty() && caches.size() == values.size(), kOp,
              ": expected one value for each cache, and at least one, got ", caches.size(),
              " caches and ", values.size(), " values");
  const at::TensorList scales = given_scales.value_or(at::TensorList());
  TORCH_CHECK(!given_scales || scales.size() == caches.size(), kOp,
              ": expected scales for each of the ", caches.size(), " caches, got ", scales.size());
  const Checker check(kOp, "cache", caches.front());
  for (size_t i = 0; i < caches.size(); ++i)
    check_shapes(check, caches[i], values[i], given_scales ? scales[i] : Tensor(),
                 positions.tensor);
  if (kMeta) return;
  c10::SmallVector<Named, 3> inputs{{"input_pos", positions.tensor}};
  for (const Tensor& value : values) inputs.emplace_back("value", value);
  check_memory(check, caches, scales, inputs);
  for (const Tensor& cache : caches) {
    if (positions.tensor.defined()) check.dimension("cache positions", cache.size(1));
  }
  check_positions(caches, values, positions);
  Update(caches, values, scales, positions).run();
}

// `Position` is a tensor or a SymInt.
template <bool kMeta, class Position>
void update_one(const Tensor& cache, const Tensor& value, Position input_pos, bool ring,
                const OptionalTensor& scales) {
  update<kMeta>(cache, value, scales ? std::optional<at::TensorList>(*scales) : std::nullopt,
                positions_from<kMeta>(input_pos, ring));
}

template <bool kMeta, class Position>
void update_many(at::TensorList caches, at::TensorList values, Position input_pos, bool ring,
                 std::optional<at::TensorList> scales) {
  update<kMeta>(caches, values, scales, positions_from<kMeta>(input_pos, ring));
}

// TorchScript does not see that `Tensor(a!)[]` writes the list's elements, and would drop the call
// or move reads across it. It takes the first overload that fits, so it is given a twin without
// annotations, of which it assumes the worst. The twin calls the real overload.
void define_script_twin(const std::string& overload, const std::string& position_type) {
  const auto call_real_overload = [overload](torch::jit::Stack& stack) {
    find_op("gpuops::kv_cache_update", overload.c_str()).callBoxed(stack);
  };
  torch::jit::registerOperator(
      {"gpuops::kv_cache_update.script_" + overload + "(Tensor[] cache, Tensor[] value, " +
           position_type + " input_pos, *, bool ring=False, Tensor[]? scales=None) -> ()",
       torch::jit::Operation(call_real_overload), c10::AliasAnalysisKind::CONSERVATIVE});
}

template <class Position>
void define(torch::Library& m, const char* one, const char* many, const char* position_type) {
  for (const auto& [name, list] : {std::pair(one, ""), std::pair(many, "[]")}) {
    m.def(schema(name, "(Tensor(a!)", list, " cache, Tensor", list, " value, ", position_type,
                 " input_pos, *, bool ring=False, Tensor(b!)", list, "? scales=None) -> ()"));
    m.impl(name, c10::DispatchKey::ADInplaceOrView, bump_versions());
  }
  implement<&update_one<false, Position>, &update_one<true, Position>>(m, one);
  implement<&update_many<false, Position>, &update_many<true, Position>>(m, many);
}

}  // namespace

void check_cache(const Checker& check, const Names& names, const Tensor& cache,
                 const Tensor& scales) {
  check.tensor(names.cache, cache);
  TORCH_CHECK(cache.dim() == 4, check.op(), ": expected ", names.cache,
              " to have shape [max_batch, max_seq, heads, dim], got ", cache.sym_sizes());
  TORCH_CHECK(cache.element_size() <= 8 && !cache.is_quantized(), check.op(), ": expected ",
              names.cache, " to have elements of 1, 2, 4 or 8 bytes, got ",
              dtype_name(cache.scalar_type()));
  if (!scales.defined()) return;
  TORCH_CHECK(cache.scalar_type() == at::kChar, check.op(), ": expected ", names.cache,
              " to be int8 with ", names.scales, ", got ", dtype_name(cache.scalar_type()));
  check.dtype(names.scales, scales, at::kFloat);
  check.shape(names.scales, scales, cache.sym_sizes().slice(0, 3));
}

void check_value(const Checker& check, const Names& names, const Tensor& cache,
                 const Tensor& scales, const Tensor& value) {
  scales.defined() ? check.floating(names.value, value)
                   : check.dtype(names.value, value, cache.scalar_type());
  TORCH_CHECK(value.dim() == 4, check.op(), ": expected ", names.value,
              " to have shape [batch, seq, heads, dim], got ", value.sym_sizes());
  check.shape(names.value, value,
              {value.sym_size(0), value.sym_size(1), cache.sym_size(2), cache.sym_size(3)});
}

void check_batch(const Checker& check, const char* name, const Tensor& cache,
                 const Tensor& tokens) {
  TORCH_SYM_CHECK(tokens.sym_size(0).sym_le(cache.sym_size(0)), check.op(), ": expected ", name,
                  " to have a batch of at most ", cache.sym_size(0), ", the cache's, got ",
                  tokens.sym_size(0));
}

void check_memory(const Checker& check, at::TensorList caches, at::TensorList scales,
                  c10::ArrayRef<Named> inputs) {
  c10::SmallVector<Tensor, 4> written(caches.begin(), caches.end());
  written.append(scales.begin(), scales.end());
  for (size_t i = 0; i < written.size(); ++i) {
    const Tensor& tensor = written[i];
    const char* name = i < caches.size() ? "cache" : "scales";
    check.writable(name, tensor);
    if (i < caches.size()) check.dimension("elements in a token", tensor.size(2) * tensor.size(3));
    for (const auto& [input_name, input] : inputs) check.disjoint(name, tensor, input_name, input);
    for (size_t j = 0; j < i; ++j) check.disjoint(name, tensor, "another cache", written[j]);
  }
}

// Tensor positions come first, or an int overload would swallow a one-element tensor.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  define_script_twin("list_tensor", "Tensor");
  define_script_twin("list", "int");
  define<const Tensor&>(m, "kv_cache_update.tensor", "kv_cache_update.list_tensor", "Tensor");
  define<c10::SymInt>(m, "kv_cache_update", "kv_cache_update.list", "SymInt");
}

}  // namespace gpuops::ops::kv_cache
