#include "ops/aten/optim/table.h"

#include "vulkan/device/speed.h"

namespace gpuops::ops::optim {
namespace {

// A model's parameters fill one or two, and an upload of this size costs little.
constexpr size_t kPageRows = 256;

// The tensor whose type and size are the row's.
const Tensor& leader(const Row& row, Work work) {
  return *row.tensors[std::countr_zero(work.reads | work.writes)];
}

struct Range {
  uintptr_t begin;
  uintptr_t end;
  const Row* row;
  bool written;
};

Range range_of(const Tensor& tensor, const Row* row, bool written) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {begin, begin + tensor.nbytes(), row, written};
}

}  // namespace

bool is_tabular(const Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone() && is_float_type(tensor.scalar_type()) &&
         tensor.is_non_overlapping_and_dense();
}

bool are_alike(const Tensor& a, const Tensor& b) {
  if (!b.defined() || a.device() != b.device() || a.dtype() != b.dtype() ||
      a.sizes() != b.sizes()) {
    return false;
  }
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return false;
  }
  return true;
}

bool depend_on_each_other(c10::ArrayRef<Row> rows, Work work, const Tensor& scalar) {
  std::vector<Range> ranges;
  ranges.reserve(rows.size() * std::popcount(work.reads | work.writes) + 1);
  if (scalar.defined()) ranges.push_back(range_of(scalar, nullptr, false));
  for (const Row& row : rows) {
    if (leader(row, work).numel() == 0) continue;
    for (uint32_t slot = 0; slot < shader::SLOTS; ++slot) {
      if (((work.reads | work.writes) & bit(slot)) == 0) continue;
      ranges.push_back(range_of(*row.tensors[slot], &row, (work.writes & bit(slot)) != 0));
    }
  }
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.begin, range.row); });

  uintptr_t used_until = 0;
  uintptr_t written_until = 0;
  for (size_t i = 0; i < ranges.size();) {
    // A row may name the very same memory twice, since one thread reads and writes each element.
    Range range = ranges[i];
    for (++i; i < ranges.size() && ranges[i].begin == range.begin && ranges[i].row == range.row;
         ++i) {
      range.written = range.written || ranges[i].written;
    }
    if (range.begin < (range.written ? used_until : written_until)) return true;
    used_until = std::max(used_until, range.end);
    if (range.written) written_until = std::max(written_until, range.end);
  }
  return false;
}

Address address_of(runtime::Launch& launch, const Tensor& tensor, bool written) {
  constexpr auto kAnyOrder = runtime::Layout::Strided;
  if (!tensor.defined()) return 0;
  return launch
      .strided(written ? runtime::update(tensor, kAnyOrder) : runtime::read(tensor, kAnyOrder))
      .address;
}

Page::Page(runtime::Launch& launch, c10::ArrayRef<const Row*> rows, Work work)
    : launch_(launch),
      constants_{
          .THREADS = workgroup_size(launch.device(), 256, launch.device().tuning.widest_group),
          .TYPE = float_type(leader(*rows.front(), work)),
          .OPERATION = work.operation,
          .READS = work.reads,
          .WRITES = work.writes} {
  const int64_t group_bytes = int64_t{16} * constants_.THREADS * shader::THREAD_VECTORS;
  std::array<shader::Entry, kPageRows> entries{};
  for (const Row* row : rows) {
    const int64_t count = leader(*row, work).numel();
    shader::Entry& entry = entries[table_.size++];
    entry = {.count = static_cast<uint64_t>(count),
             .first_group = table_.end_group,
             .scalar = row->scalar};
    for (uint32_t slot = 0; slot < shader::SLOTS; ++slot) {
      if (row->tensors[slot] == nullptr) continue;
      entry.slots[slot] = address_of(launch, *row->tensors[slot], (work.writes & bit(slot)) != 0);
    }
    table_.end_group += u32(ceil_div(count * item_bytes(constants_.TYPE), group_bytes));
  }
  table_.entries = launch.constants(entries);
  const int64_t passes = std::popcount(work.reads) + std::popcount(work.writes);
  flops_ = static_cast<double>(passes * group_bytes * table_.end_group) * vulkan::kFlopsPerByte;
}

void for_each_page(runtime::Launch& launch, c10::ArrayRef<Row> rows, Work work,
                   c10::function_ref<void(const Page&)> body) {
  std::array<std::vector<const Row*>, 3> by_type;
  for (const Row& row : rows) {
    const Tensor& tensor = leader(row, work);
    if (tensor.numel() > 0) by_type.at(float_type(tensor)).push_back(&row);
  }
  for (const c10::ArrayRef<const Row*> all : by_type) {
    for (size_t first = 0; first < all.size(); first += kPageRows) {
      body(Page(launch, all.slice(first, std::min(kPageRows, all.size() - first)), work));
    }
  }
}

}  // namespace gpuops::ops::optim
