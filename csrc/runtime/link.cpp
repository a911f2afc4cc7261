#include "runtime/link.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "vulkan/counters.h"

namespace gpuops::runtime {
namespace {

template <class T>
void append(std::vector<T>& to, std::vector<T>& from) {
  for (T& item : from) to.push_back(std::move(item));
  from.clear();
}

// Integer types, so that no bit pattern is normalized on the way.
at::Tensor as_bits(const View& view, c10::Device device) {
  const at::ScalarType type = view.item_size == 1   ? at::kByte
                              : view.item_size == 2 ? at::kShort
                              : view.item_size == 4 ? at::kInt
                              : view.item_size == 8 ? at::kLong
                                                    : at::kComplexDouble;
  return at::for_blob(view.data, view.sizes)
      .strides(view.strides)
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace

vulkan::Span Scope::hold(vulkan::Block block) {
  buffers.push_back(block.span().buffer);
  return blocks.emplace_back(std::move(block)).span();
}

void Scope::absorb(Scope& other) {
  append(buffers, other.buffers);
  append(blocks, other.blocks);
  append(after_kernels, other.after_kernels);
  append(after_submission, other.after_submission);
}

int64_t count_staged(const Boxes& boxes) {
  int64_t bytes = 0;
  for (const View& box : boxes) bytes += box.bytes();
  vulkan::counters.bytes_staged += boxes.front().access == Access::Update ? 2 * bytes : bytes;
  return bytes;
}

int64_t staging_offset(const Boxes& boxes) {
  const View& first = boxes.front();
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first.data) % 16);
  return first.is_contiguous() && offset % first.item_size == 0 ? offset : 0;
}

void gather(const Boxes& boxes, std::byte* packed, const Copy& copy) {
  for (const View& box : boxes) {
    copy(box.packed_at(packed), box);
    packed += box.bytes();
  }
}

void scatter(const Boxes& boxes, std::byte* packed, const Copy& copy) {
  gather(boxes, packed, [&](const View& staged, const View& box) { copy(box, staged); });
}

void copy_with_torch(const View& to, const View& from, c10::Device device) {
  const c10::InferenceMode no_autograd;
  as_bits(to, device).copy_(as_bits(from, device));
}

}  // namespace gpuops::runtime
