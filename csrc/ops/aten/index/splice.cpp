// Ops that rearrange elements by their places alone: cat, flip, roll, tril and triu.
#include <ATen/WrapDimUtils.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/roll_native.h>

#include "ops/aten/index/op.h"

namespace gpuops::ops::index {
namespace {

// The result, the two sources and the side, as in shaders/index/index_splice.comp.
using Splice = Walk<4>;

void record_splice(runtime::Launch& launch, Splice walk, int64_t item_size,
                   runtime::Order order = runtime::Order::AfterEarlier) {
  walk.simplify();
  const int64_t unit = walk.widen(item_size, {Role::Data, Role::Data, Role::Data, Role::Position});
  const auto bind = [&](const shader::Box& box, const Splice::Operands& operands) {
    return shader::SpliceParameters{.box = box,
                                    .result = operands[0],
                                    .first = operands[1],
                                    .second = operands[2],
                                    .side = operands[3],
                                    .unit_bytes = u32(unit)};
  };
  dispatch_walk(launch, shader::index_splice({}), walk, bind, order);
}

// Writes `first` and then `second`, which may be undefined, from `to` on.
void record_pair(runtime::Launch& launch, const Tensor& result, Address to, int64_t dim,
                 const Tensor& first, const Tensor& second, runtime::Order order) {
  const int64_t item = result.element_size();
  const Tensor& last = second.defined() ? second : first;
  const int64_t split = second.defined() ? first.size(dim) : 0;
  // The stride of a single slice is arbitrary, and could only spoil the alignment.
  const auto bytes = [&](const Tensor& part, int64_t d) {
    return part.size(d) == 1 ? 0 : part.stride(d) * item;
  };
  Splice walk({to, address_of(launch, first), address_of(launch, last) - split * bytes(last, dim),
               static_cast<Address>(-split * item)});
  for (int64_t d = 0; d < result.dim(); ++d) {
    const bool joins = d == dim && second.defined();
    walk.add_axis(last.size(d) + (joins ? split : 0),
                  {result.stride(d) * item, bytes(first, d), bytes(last, d), joins ? item : 0});
  }
  record_splice(launch, walk, item, order);
}

// Old programs pass a tensor of shape [0] among those of any shape.
bool is_placeholder(const Tensor& part) {
  return part.dim() == 1 && part.size(0) == 0;
}

Tensor empty_for_cat(at::TensorList parts, int64_t& dim) {
  TORCH_CHECK_VALUE(!parts.empty(), "torch.cat(): expected a non-empty list of Tensors");
  at::ScalarType type = parts[0].scalar_type();
  at::MemoryFormat format = parts[0].suggest_memory_format();
  for (size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK(parts[i].dim() > 0, "zero-dimensional tensor (at position ", i,
                ") cannot be concatenated");
    type = c10::promoteTypes(type, parts[i].scalar_type());
    if (parts[i].suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
  }
  const auto* model = std::ranges::find_if_not(parts, is_placeholder);
  if (model == parts.end()) return at::empty({0}, parts[0].options().dtype(type));

  dim = at::maybe_wrap_dim(dim, model->dim());
  c10::DimVector sizes(model->sizes());
  sizes[dim] = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (is_placeholder(parts[i])) continue;
    TORCH_CHECK(parts[i].dim() == model->dim(), "Tensors must have same number of dimensions: got ",
                model->dim(), " and ", parts[i].dim());
    for (int64_t d = 0; d < model->dim(); ++d) {
      TORCH_CHECK(d == dim || parts[i].size(d) == sizes[d],
                  "Sizes of tensors must match except in dimension ", dim, ". Expected size ",
                  sizes[d], " but got size ", parts[i].size(d), " for tensor number ", i,
                  " in the list.");
    }
    sizes[dim] += parts[i].size(dim);
  }
  return at::empty(sizes, model->options().dtype(type), format);
}

// A dispatch for each two parts, with no barrier between them.
Tensor cat(at::TensorList tensors, int64_t dim) {
  Tensor result = empty_for_cat(tensors, dim);
  if (result.numel() == 0) return result;
  c10::SmallVector<Tensor, 4> parts;
  for (const Tensor& part : tensors) {
    if (part.numel() == 0) continue;
    parts.push_back(part.dtype() == result.dtype() ? part : part.to(result.scalar_type()));
  }
  if (parts.size() % 2 != 0) parts.emplace_back();

  runtime::Launch launch(result.device());
  Address to = address_of(launch, result, true);
  for (size_t i = 0; i < parts.size(); i += 2) {
    record_pair(launch, result, to, dim, parts[i], parts[i + 1],
                i == 0 ? runtime::Order::AfterEarlier : runtime::Order::Independent);
    const int64_t length =
        parts[i].size(dim) + (parts[i + 1].defined() ? parts[i + 1].size(dim) : 0);
    to += length * result.stride(dim) * result.element_size();
  }
  launch.finish();
  return result;
}

// FSDP2 widens its gradients this way.
Tensor& cat_out(at::TensorList tensors, int64_t dim, Tensor& out) {
  const Tensor result = cat(tensors, dim);
  TORCH_CHECK_TYPE(c10::canCast(result.scalar_type(), out.scalar_type()),
                   "torch.cat(): input types can't be cast to the desired output type ",
                   out.scalar_type());
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

Tensor flip(const Tensor& self, at::IntArrayRef dims) {
  const auto flipped = at::dim_list_to_bitset(dims, self.dim());
  Tensor result = at::empty_like(self);
  if (result.numel() == 0) return result;
  const int64_t item = self.element_size();
  runtime::Launch launch(self.device());
  Address from = address_of(launch, self);
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (flipped[d]) from += (self.size(d) - 1) * self.stride(d) * item;
  }
  Splice walk({address_of(launch, result, true), from, from, 0});
  for (int64_t d = 0; d < self.dim(); ++d) {
    const int64_t stride = self.stride(d) * (flipped[d] ? -item : item);
    walk.add_axis(self.size(d), {result.stride(d) * item, stride, stride, 0});
  }
  record_splice(launch, walk, item);
  launch.finish();
  return result;
}

template <bool kUpper>
void write_triangle(const Tensor& result, const Tensor& self, int64_t diagonal) {
  TORCH_CHECK(self.dim() >= 2, kUpper ? "triu" : "tril",
              ": input tensor must have at least 2 dimensions");
  if (self.numel() == 0) return;
  const int64_t item = self.element_size();
  // The side is negative to the left of this diagonal.
  const int64_t border = std::clamp(diagonal, -self.size(-2), self.size(-1)) + (kUpper ? 0 : 1);
  runtime::Launch launch(self.device());
  const Address from = address_of(launch, self);
  Splice walk({address_of(launch, result, true), kUpper ? 0 : from, kUpper ? from : 0,
               static_cast<Address>(-border)});
  for (int64_t d = 0; d < self.dim(); ++d) {
    const int64_t stride = self.stride(d) * item;
    const int64_t side = d == self.dim() - 1 ? 1 : d == self.dim() - 2 ? -1 : 0;
    walk.add_axis(self.size(d),
                  {result.stride(d) * item, kUpper ? 0 : stride, kUpper ? stride : 0, side});
  }
  record_splice(launch, walk, item);
  launch.finish();
}

template <bool kUpper>
Tensor triangle(const Tensor& self, int64_t diagonal) {
  Tensor result = at::empty(self.sizes(), self.options());
  write_triangle<kUpper>(result, self, diagonal);
  return result;
}

template <bool kUpper>
Tensor triangle_in_place(const Tensor& self, int64_t diagonal) {
  write_triangle<kUpper>(self, self, diagonal);
  return self;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("cat", &cat, kAnyDtype);
  m.add("cat.out", &cat_out, kAnyDtype);
  m.add("flip", &flip, kAnyDtype);
  // torch's own is made of narrow and cat.
  m.add("roll", &at::native::roll, kAnyDtype);
  m.add("tril", &triangle<false>, kAnyDtype);
  m.add("tril_", &triangle_in_place<false>, kAnyDtype);
  m.derive("tril", {"tril.out"});
  m.add("triu", &triangle<true>, kAnyDtype);
  m.add("triu_", &triangle_in_place<true>, kAnyDtype);
  m.derive("triu", {"triu.out"});
}

}  // namespace gpuops::ops::index
