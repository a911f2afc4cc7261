// sort and topk, and what follows from them: kthvalue, the medians and unique.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "device/registration.h"
#include "ops/aten/scan/op.h"
#include "ops/aten/sort/op.h"

namespace gpuops::ops::sort {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

int64_t length_along(const Tensor& self, int64_t dim) {
  return self.dim() == 0 ? 1 : self.size(dim);
}

TwoTensors stable_sort(const Tensor& self, std::optional<bool> /*stable*/, int64_t dim,
                       bool descending) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  return first_in_order(self, dim, length_along(self, dim), descending);
}

TwoTensors topk(const Tensor& self, int64_t k, int64_t dim, bool largest, bool /*sorted*/) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  TORCH_CHECK(k >= 0 && k <= length_along(self, dim), "topk: selected index k out of range");
  return first_in_order(self, dim, k, largest);
}

int64_t reduced_dim(const char* op, const Tensor& self, int64_t dim) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  TORCH_CHECK_INDEX(length_along(self, dim) > 0, op, "(): Expected reduction dim ", dim,
                    " to have non-zero size.");
  return dim;
}

TwoTensors kthvalue(const Tensor& self, int64_t k, int64_t dim, bool keepdim) {
  dim = reduced_dim("kthvalue", self, dim);
  TORCH_CHECK(k >= 1 && k <= length_along(self, dim),
              "kthvalue(): selected number k out of range for dimension ", dim);
  const auto [values, indices] = first_in_order(self, dim, k, false);
  if (self.dim() == 0) return {values, indices};
  const auto last = [&](const Tensor& first_k) {
    return keepdim ? first_k.narrow(dim, k - 1, 1) : first_k.select(dim, k - 1);
  };
  return {last(values).clone(), last(indices).clone()};
}

// NaNs sort last, so their number tells where the first of them lies, and the middle of the rest.
template <bool kSkipsNan>
TwoTensors median_along(const Tensor& self, int64_t dim, bool keepdim) {
  dim = reduced_dim("median", self, dim);
  const int64_t length = length_along(self, dim);
  const auto [values, indices] = first_in_order(self, dim, length, false);
  if (self.dim() == 0) return {values, indices};
  const Tensor numbers = self.eq(self).sum(dim, /*keepdim=*/true);
  Tensor place = numbers.sub(1).div_(2, "trunc");
  if (!kSkipsNan) place = at::where(numbers.lt(length), numbers, place);
  const auto pick = [&](const Tensor& sorted) {
    const Tensor picked = sorted.gather(dim, place);
    return keepdim ? picked : picked.squeeze(dim);
  };
  return {pick(values), pick(indices)};
}

template <bool kSkipsNan>
Tensor median(const Tensor& self) {
  if (self.numel() == 0)
    return at::full({}, NAN, self.options().dtype(at::kFloat)).to(self.dtype());
  return std::get<0>(median_along<kSkipsNan>(self.reshape(-1), 0, false));
}

// The first of each run of equal values, the run of each value, and the runs' lengths.
ThreeTensors runs_in(const Tensor& line, bool with_inverse, bool with_counts) {
  const int64_t length = line.numel();
  const Tensor none = at::empty({0}, line.options().dtype(at::kLong));
  if (length == 0) return {line.clone(), none, none.clone()};
  // One more run starts past the end.
  const Tensor begins = at::ones({length + 1}, line.options().dtype(at::kBool));
  begins.slice(0, 1, length).copy_(line.slice(0, 1).ne(line.slice(0, 0, -1)));
  const Tensor bounds = scan::nonzero_positions(begins);
  const Tensor starts = bounds.slice(0, 0, -1);
  return {line.index_select(0, starts),
          with_inverse ? begins.slice(0, 0, -1).cumsum(0).sub_(1) : none,
          with_counts ? bounds.slice(0, 1).sub(starts) : none.clone()};
}

ThreeTensors unique_consecutive(const Tensor& self, bool with_inverse, bool with_counts,
                                std::optional<int64_t> dim) {
  device::decline_if(dim && (self.dim() != 1 || (*dim != 0 && *dim != -1)));
  const auto [values, inverse, counts] = runs_in(self.reshape(-1), with_inverse, with_counts);
  return {values, with_inverse ? inverse.view(self.sizes()) : inverse, counts};
}

ThreeTensors unique_with_counts(const Tensor& self, bool /*sorted*/, bool with_inverse,
                                bool with_counts) {
  const auto [line, order] = first_in_order(self.reshape(-1), 0, self.numel(), false);
  const auto [values, runs, counts] = runs_in(line, with_inverse, with_counts);
  return {values, with_inverse ? runs.scatter(0, order, runs).view(self.sizes()) : runs, counts};
}

TwoTensors unique(const Tensor& self, bool sorted, bool with_inverse) {
  const auto [values, inverse, counts] = unique_with_counts(self, sorted, with_inverse, false);
  return {values, inverse};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("sort.stable", &stable_sort);
  m.derive("sort.stable", {"sort.values_stable"});
  m.add("topk", &topk);
  m.derive("topk", {"topk.values"});
  m.add("kthvalue", &kthvalue);
  m.derive("kthvalue", {"kthvalue.values"});
  m.add("median", &median<false>);
  m.add("median.dim", &median_along<false>);
  m.derive("median.dim", {"median.dim_values"});
  m.add("nanmedian", &median<true>);
  m.add("nanmedian.dim", &median_along<true>);
  m.derive("nanmedian.dim", {"nanmedian.dim_values"});
  m.add("_unique", &unique);
  m.add("_unique2", &unique_with_counts);
  m.add("unique_consecutive", &unique_consecutive);
}

}  // namespace gpuops::ops::sort
