// A cache's keys and values in 3-D storage images. See shaders/kv_cache/texels.h.
#pragma once

#include "ops/common.h"
#include "runtime/textures.h"
#include "shaders/kv_cache/texels.h"

namespace gpuops::ops::kv_cache {

class Textures {
 public:
  // Takes only the shapes, dtype and device of [max_batch, capacity, heads, dim] keys and values.
  // The contents are arbitrary. On the meta device it allocates nothing.
  Textures(const Tensor& keys, const Tensor& values);

  // Tensors of those shapes over a single element.
  const std::array<Tensor, 2>& shapes() const { return shapes_; }
  Pages pages() const { return pages_; }
  std::string_view variant() const {
    return shapes_[0].element_size() == 2 ? "texture16" : "texture32";
  }

  // Binds the images, and writes checked tokens from `position` on. The slots wrap round.
  void record_write(runtime::Launch& launch, const std::array<Tensor, 2>& tokens,
                    int64_t position) const;
  // A resident copy of the first slots of the first sequences. `which` is 0 for keys.
  Tensor read(size_t which, int64_t batch, int64_t slots) const;

 private:
  void record_copy(runtime::Launch& launch, size_t which, const runtime::View& tokens,
                   int64_t position) const;

  std::array<Tensor, 2> shapes_;
  Pages pages_{};
  runtime::Textures images_;
};

}  // namespace gpuops::ops::kv_cache
