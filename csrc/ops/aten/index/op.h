// What the ops that gather and scatter have in common: each describes itself as an Indexing.
#pragma once

#include <ATen/core/List.h>

#include "device/registration.h"
#include "ops/aten/index/plan.h"
#include "ops/common.h"
#include "vulkan/device/speed.h"

// A fault's message must be a literal.
#define OUT_OF_BOUNDS(op) op ": index {} is out of bounds for a dimension of size {}"

namespace gpuops::ops::index {

using IndexList = c10::List<OptionalTensor>;

// For ops that only move elements.
constexpr device::Takes kAnyDtype{.any_dtype = true};

// Strides are in elements.
struct IndexAxis {
  int64_t size;
  int64_t indexed_stride;  // 0 where only the index moves
  int64_t index_stride;
};

// At each place of a shape, the element of `indexed` that lies `index * step` past the place's own.
struct Indexing {
  Tensor indexed;
  Tensor index;
  c10::SmallVector<IndexAxis, 6> axes;
  int64_t step;
  int64_t limit;
  const char* fault;
  uint32_t negatives = shader::REFUSED;
  bool distinct = false;  // it is known that no two places name one element

  c10::DimVector sizes() const;
  bool is_empty() const;
};

// An index for each place, as in gather. The dimensions here and below are not negative.
Indexing elements_along(const Tensor& indexed, int64_t dim, const Tensor& index, const char* fault);
// The dimensions of `index` in the place of `dim`, as in index_select.
Indexing slices_along(const Tensor& indexed, int64_t dim, const Tensor& index, const char* fault);
// As in `indexed[indices]`. It waits for the count of a mask.
Indexing subscripted(const Tensor& indexed, const IndexList& indices, const char* fault);
// Checks a list's length and dtypes and its masks' shapes.
void check_subscripts(const Tensor& indexed, const IndexList& indices);
bool is_mask(const Tensor& index);
void check_index_dtype(const char* op, const Tensor& index);

// `plain`, `source` and the result have the indexing's shape, or are larger in any dimension.
void gather_into(const Tensor& plain, const Indexing& indexing);
Tensor gather(const Indexing& indexing);
// Of several sources for one element, the last is written.
void scatter(const Indexing& indexing, const Tensor& source);
void fill(const Indexing& indexing, const at::Scalar& value);

struct Reduction {
  uint32_t combine = shaders::combine::SUM;
  bool with_target = true;
  bool averages = false;  // only floating types
  at::Scalar scale = 1;   // of a sum's source
  int64_t ignored_index = -1;
};
void scatter_reduce(const Indexing& indexing, const Tensor& source, const Reduction& reduction);

// Sets or adds to `keys`, which is contiguous and has the shape of `index`: index * step, or -1.
void accumulate_keys(const Tensor& keys, const Tensor& index, int64_t limit, int64_t step,
                     const char* fault, bool adds);

inline Address address_of(runtime::Launch& launch, const Tensor& tensor, bool written = false) {
  constexpr auto kLayout = runtime::Layout::Strided;
  return launch.strided(written ? runtime::update(tensor, kLayout) : runtime::read(tensor, kLayout))
      .address;
}

// Runs a thread for each place of the walk, with the parameters that `bind(box, operands)` gives.
template <class Kernel, size_t N, class Bind>
void dispatch_walk(runtime::Launch& launch, Kernel kernel, const Walk<N>& walk, const Bind& bind,
                   runtime::Order order = runtime::Order::AfterEarlier) {
  // Reading or writing at random costs a whole transaction of 32 bytes.
  constexpr double kFlopsPerPlace = 2 * 32 * vulkan::kFlopsPerByte;
  const int64_t count = walk.count();
  if (count == 0) return;
  const uint32_t threads = kernel.THREADS = threads_for(launch.device());
  const int64_t step = launch.step_for(count, static_cast<double>(count) * kFlopsPerPlace, 1);
  walk.for_boxes(std::min(step, kGiB), [&](const shader::Box& box, const auto& operands) {
    const auto dispatch_box = [&](runtime::Chunk /*all*/) {
      launch.dispatch(kernel, bind(box, operands), ceil_div(box.count, threads), order);
    };
    launch.for_chunks(1, {}, dispatch_box, {.flops = box.count * kFlopsPerPlace});
  });
}

}  // namespace gpuops::ops::index
