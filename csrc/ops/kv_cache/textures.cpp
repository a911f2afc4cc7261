#include "ops/kv_cache/textures.h"

#include <ATen/ops/empty.h>

#include "interop/resident.h"
#include "ops/checks.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "shaders/kv_cache/texture_copy.h"

namespace gpuops::ops::kv_cache {
namespace {

namespace shader = shaders::texture_copy;

// A head's last page is partly unused, so longer ones would waste more.
constexpr int64_t kMostPagePositions = 256;

Tensor shape_of(const Tensor& tensor) {
  return at::empty({}, tensor.options()).expand(tensor.sizes());
}

}  // namespace

Textures::Textures(const Tensor& keys, const Tensor& values)
    : shapes_{shape_of(keys), shape_of(values)} {
  if (keys.is_meta()) return;
  const c10::Device device = keys.device();
  const uint32_t item_bytes = u32(keys.element_size());
  const int64_t side = runtime::longest_texture_side(device, item_bytes);
  TORCH_CHECK(side > 0, "KVCache: ", runtime::device_info(device).name,
              " lacks 3-D storage images with four ", 8 * item_bytes,
              "-bit channels, which storage='texture' needs; use storage='buffer'");

  const int64_t capacity = keys.size(1);
  const int64_t positions = std::min<int64_t>(std::bit_floor(u32(side)), kMostPagePositions);
  const int64_t head_pages = ceil_div(capacity, positions);
  const int64_t pages = keys.size(0) * keys.size(2) * head_pages;
  const auto abreast = std::bit_ceil(static_cast<uint64_t>(ceil_div(pages, side)));
  const auto extent = [&](const Tensor& cache) {
    const uint64_t width = abreast * ceil_div(cache.size(3), 4);
    TORCH_CHECK(std::cmp_less_equal(width, side),
                "KVCache: expected a cache that fits a texture of ", side, " texels a side, got ",
                cache.sizes(), "; use storage='buffer'");
    return std::array{static_cast<uint32_t>(width), u32(std::min(capacity, positions)),
                      u32(ceil_div(pages, static_cast<int64_t>(abreast)))};
  };
  images_ = runtime::make_textures(device, item_bytes, {extent(keys), extent(values)});
  pages_ = {.position_bits = u32(std::countr_zero(u32(positions))),
            .abreast_bits = u32(std::countr_zero(abreast)),
            .of_head = u32(head_pages),
            .of_sequence = u32(head_pages * keys.size(2))};
}

void Textures::record_write(runtime::Launch& launch, const std::array<Tensor, 2>& tokens,
                            int64_t position) const {
  for (size_t which = 0; which < tokens.size(); ++which) {
    const runtime::View all = runtime::read(tokens.at(which), runtime::Layout::Strided);
    // A ring's later tokens would overwrite these.
    const int64_t lost = std::max<int64_t>(all.sizes[1] - shapes_[0].size(1), 0);
    record_copy(launch, which, all.narrow(1, lost, all.sizes[1] - lost), position + lost);
  }
}

Tensor Textures::read(size_t which, int64_t batch, int64_t slots) const {
  const Tensor& shape = shapes_.at(which);
  const std::array sizes{batch, slots, shape.size(2), shape.size(3)};
  if (shape.is_meta()) return at::empty(sizes, shape.options());
  Tensor tokens = interop::empty_resident(sizes, shape.options());
  runtime::Launch launch(shape.device());
  record_copy(launch, which, runtime::write(tokens, runtime::Layout::Strided), 0);
  launch.finish();
  return tokens;
}

void Textures::record_copy(runtime::Launch& launch, size_t which, const runtime::View& tokens,
                           int64_t position) const {
  runtime::refuse_during_capture("Using a texture");
  launch.bind(images_);
  const int64_t capacity = shapes_[0].size(1);
  const int64_t dim = tokens.sizes[3];
  const int64_t token_texels = tokens.sizes[2] * ceil_div(dim, 4);
  auto kernel = shader::texture_copy({.THREADS = workgroup_size(launch.device(), 128),
                                      .TYPE = tokens.item_size == 4 ? FLOAT32 : FLOAT16,
                                      .TO_TEXTURE = tokens.reads(),
                                      .VALUES = which == 1},
                                     variant());
  const auto copy_box = [&](const runtime::View& box, int64_t sequence, int64_t token) {
    const runtime::Strided bound = launch.strided(box);
    const auto stride = [&](size_t d) -> uint64_t { return bound.strides[d] * box.item_size; };
    const shader::Parameters p{.buffer_address = bound.address,
                               .strides = {stride(0), stride(1), stride(2), stride(3)},
                               .pages = pages_,
                               .first_sequence = u32(sequence),
                               .first_slot = u32((position + token) % capacity),
                               .capacity = u32(capacity),
                               .tokens = u32(box.sizes[1]),
                               .heads = u32(box.sizes[2]),
                               .dim = u32(dim),
                               .threads = u32(box.sizes[0] * box.sizes[1] * token_texels)};
    kernel.WHOLE_QUADS =
        dim % 4 == 0 && bound.strides[3] == 1 &&
        (bound.address | stride(0) | stride(1) | stride(2)) % (4 * box.item_size) == 0;
    launch.dispatch(kernel, p, ceil_div(p.threads, kernel.THREADS));
  };
  launch.for_token_boxes(tokens, {tokens}, copy_box,
                         {.max_rows = std::max<int64_t>(kGiB / token_texels, 1)});
}

}  // namespace gpuops::ops::kv_cache
