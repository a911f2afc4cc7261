// torch.classes.gpuops._Textures: what KVCache(storage="texture") holds instead of two tensors.
#include <torch/custom_class.h>

#include "ops/attention/problem.h"
#include "ops/memory/op.h"

namespace gpuops::ops::attention {
namespace {

constexpr const char* kName = "KVCache";

// Methods do not pass the dispatcher, which does this for ops.
Tensor screened(const char* name, const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  check_dense(kName, name, tensor);
  TORCH_CHECK(!wants_grad(kName, tensor), kName, " is not differentiable, but ", name,
              " requires grad; call it under torch.no_grad(), or detach the tensor");
  return materialized(tensor);
}

Tensor checked_keys(const Tensor& keys, const Tensor& values) {
  const Checker check(kName, "keys", keys);
  check.floating("keys", keys);
  check.dtype("values", values, keys.scalar_type());
  TORCH_CHECK(keys.dim() == 4 && values.dim() == 4 && keys.numel() > 0 && values.numel() > 0, kName,
              ": expected keys and values with four dimensions, none of them empty");
  check.shape("values", values, {keys.size(0), keys.size(1), keys.size(2), values.size(3)});
  check.dimension("cache positions", keys.size(1));
  return keys;
}

class TextureCache : public torch::CustomClassHolder {
 public:
  // The whole cache's first contents.
  TextureCache(const Tensor& keys, const Tensor& values)
      : textures_(checked_keys(keys, values), values) {
    write(keys, values, 0, false);
  }

  std::vector<Tensor> shapes() const { return {textures_.shapes()[0], textures_.shapes()[1]}; }

  Tensor read(int64_t which, int64_t batch, int64_t slots) const {
    const Tensor& shape = textures_.shapes().at(which);
    TORCH_CHECK_INDEX(batch >= 0 && batch <= shape.size(0) && slots >= 0 && slots <= shape.size(1),
                      kName, ": expected a part of ", shape.sizes(), ", got ", batch, " x ", slots);
    return textures_.read(which, batch, slots);
  }

  Tensor whole(int64_t which) const {
    return read(which, textures_.shapes()[0].size(0), textures_.shapes()[0].size(1));
  }

  void write(const Tensor& key, const Tensor& value, int64_t position, bool ring) const {
    const auto& caches = textures_.shapes();
    const std::array tokens{screened("key", key), screened("value", value)};
    const Checker check(kName, "the cache", caches[0]);
    kv_cache::check_value(check, {"k_cache", "key", "k_scales"}, caches[0], {}, tokens[0]);
    kv_cache::check_value(check, {"v_cache", "value", "v_scales"}, caches[1], {}, tokens[1]);
    kv_cache::check_batch(check, "key", caches[0], tokens[0]);
    kv_cache::check_batch(check, "value", caches[1], tokens[1]);
    const int64_t count = std::max(key.size(1), value.size(1));
    TORCH_CHECK_INDEX(position >= 0 && (ring || position <= caches[0].size(1) - count), kName,
                      ": expected room for ", count, " token(s) in a cache of ", caches[0].size(1),
                      " positions, got position ", position);
    if (key.is_meta()) return;
    runtime::Launch launch(key.device());
    textures_.record_write(launch, tokens, position);
    launch.finish();
  }

  // Writes, and then attends, as cached_attention does. With a window, the cache is a ring.
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, int64_t position,
                std::optional<double> scale, std::optional<int64_t> window,
                std::optional<double> softcap, const OptionalTensor& first_pos,
                const OptionalTensor& key_mask) const {
    return solve({.query = screened("query", query),
                  .keys = textures_.shapes(),
                  .mask = screened("key_mask", or_undefined(key_mask)),
                  .cached = true,
                  .positions = {.start = position, .ring = window.has_value()},
                  .first_pos = screened("first_pos", or_undefined(first_pos)),
                  .textures = &textures_},
                 {screened("key", key), screened("value", value)}, scale, window, softcap,
                 query.is_meta());
  }

 private:
  kv_cache::Textures textures_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  using Self = c10::intrusive_ptr<TextureCache>;
  using State = std::tuple<Tensor, Tensor>;
  m.class_<TextureCache>("_Textures")
      .def(torch::init<Tensor, Tensor>())
      .def("shapes", &TextureCache::shapes)
      .def("read", &TextureCache::read)
      .def("whole", &TextureCache::whole)
      .def("write", &TextureCache::write)
      .def("attend", &TextureCache::attend)
      // torch.export asks for this first.
      .def("__obj_flatten__",
           [](const Self&) -> State {
             TORCH_CHECK(false, kName, ": a graph cannot hold a texture; use storage='buffer', ",
                         "or torch.jit.script");
           })
      .def_pickle(
          [](const Self& self) {
            return State(readable(self->whole(0)), readable(self->whole(1)));
          },
          [](State state) {
            return c10::make_intrusive<TextureCache>(std::get<0>(state), std::get<1>(state));
          });
}

}  // namespace gpuops::ops::attention
