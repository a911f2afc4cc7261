#include "ops/generated/op.h"

#include <torch/library.h>

#include <deque>
#include <numeric>

#include "device/allocator.h"
#include "ops/aten/index/op.h"
#include "ops/common.h"
#include "ops/generated/plan.h"
#include "ops/sliced_dispatch.h"
#include "runtime/storage.h"

namespace gpuops::ops::generated {
namespace {

using runtime::Address;

struct Generated {
  std::string_view name;
  uint32_t form;
  int64_t lanes;  // at most
  int64_t held;
  int64_t cost;  // of a place, as bytes of traffic
  std::vector<uint32_t> roles;
};

std::mutex mutex;

std::deque<Generated>& all_added() {
  static auto* const all = new std::deque<Generated>;
  return *all;
}

const Generated& added(int64_t number) {
  const std::scoped_lock lock(mutex);
  return all_added().at(number);
}

// To the end of its storage, since a graph may view more of an input than that shows.
runtime::View whole_of(const Tensor& tensor, bool written) {
  TORCH_CHECK(runtime::lies_within_storage(tensor), "torch.compile: a tensor of shape ",
              tensor.sizes(), " reaches past its storage; was that freed or resized?");
  runtime::View view = written ? runtime::update(tensor) : runtime::read(tensor);
  const auto stored = static_cast<int64_t>(tensor.storage().nbytes()) / view.item_size;
  view.sizes = {tensor.numel() == 0 ? 0 : stored - tensor.storage_offset()};
  view.strides = {1};
  return view;
}

// The kernel's indices move in whole vectors if `multiple` is one of their length.
void run(int64_t number, at::TensorList tensors, at::IntArrayRef sizes, int64_t items,
         int64_t places, int64_t multiple) {
  const Generated& own = added(number);
  TORCH_INTERNAL_ASSERT(tensors.size() == own.roles.size());
  if (items == 0 || tensors.empty()) return;
  const c10::Device device = tensors.front().device();
  Work work{own.form, std::gcd(own.lanes, multiple), own.held, items, places};
  if (work.has_rows()) work.lanes = std::gcd(work.lanes, places);

  runtime::Launch launch(device, runtime::Overlap::WhenDisjoint);
  shader::Parameters parameters{
      .index_fault = launch.fault_slot(OUT_OF_BOUNDS("torch.compile")),
      .zero_fault = launch.fault_slot("ZeroDivisionError: integer division")};
  c10::SmallVector<uint64_t, 32> words(sizes.begin(), sizes.end());
  bool is_aligned = true;
  for (size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK(tensors[i].device() == device && device.is_privateuseone(),
                "torch.compile: Expected all tensors to be on the same device, but found ", device,
                " and ", tensors[i].device());
    device::heed_origin(tensors[i]);
    const uint32_t role = own.roles[i];
    const runtime::View view = whole_of(tensors[i], (role & shader::WRITTEN) != 0);
    // A discarded load needs some valid address.
    const Address address = view.numel() == 0 ? parameters.index_fault : launch.dense(view);
    const int64_t length = (role & shader::GUARDED) != 0 ? view.numel() : 0;
    words.push_back(address);
    if ((role & shader::GUARDED) != 0) words.push_back(length);
    if ((role & shader::IN_VECTORS) != 0) {
      is_aligned &= address % std::min<int64_t>(work.lanes * view.item_size, 16) == 0 &&
                    length % work.lanes == 0;
    }
  }
  if (words.size() > shader::PUSHED_WORDS) {
    const auto rest = std::span(words.data(), words.size()).subspan(shader::PUSHED_WORDS - 1);
    rest.front() = launch.constants(std::as_bytes(rest));
    words.resize(shader::PUSHED_WORDS);
  }
  std::ranges::copy(words, parameters.words);

  const auto dispatch = [&](const Work& part) {
    if (part.items == 0) return;
    auto [kernel, group_items] = plan(launch.device(), part);
    kernel.shader = own.name;
    kernel.ALIGNED = is_aligned || part.lanes == 1;
    dispatch_sliced(launch, kernel, parameters, ceil_div(part.items, group_items),
                    std::min(group_items, part.items) * places * own.cost);
  };
  Work tail{own.form, 1, own.held, work.has_rows() ? 0 : items % work.lanes, places};
  work.items -= tail.items;
  dispatch(work);
  parameters.tail = u32(tail.items);
  dispatch(tail);
  launch.finish();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if ((own.roles[i] & shader::WRITTEN) != 0) device::note_origin(tensors[i]);
  }
}

}  // namespace

int64_t add(const std::string& name, const std::string& spirv, uint32_t form, int64_t lanes,
            int64_t held, int64_t cost, std::vector<uint32_t> roles) {
  Generated generated{vulkan::add_spirv(name, spirv), form, lanes, held, cost, std::move(roles)};
  const std::scoped_lock lock(mutex);
  all_added().push_back(std::move(generated));
  return std::ssize(all_added()) - 1;
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_run_generated(int kernel, Tensor[] tensors, int[] sizes, int items, int places, "
      "int multiple) -> ()",
      &run);
}

}  // namespace gpuops::ops::generated
