// CPU tensors: resident, imported for one call, or staged in overlapping chunks.
#include <ATen/Parallel.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <map>

#include "runtime/context.h"
#include "runtime/interop.h"
#include "runtime/resident_ranges.h"
#include "vulkan/arithmetic.h"
#include "vulkan/device/speed.h"
#include "vulkan/settings.h"

namespace gpuops::interop {
namespace {

using vulkan::Span;
using Clock = std::chrono::steady_clock;

// The host fills one chunk and drains another while the GPU works on those between.
constexpr size_t kChunksInFlight = 2;
constexpr int64_t kChunkBytes = 16 * kMiB;
// Below these sizes the fixed cost of an import, of waking threads or of a bus copy dominates.
constexpr int64_t kLeastImport = 64 * kKiB;
constexpr int64_t kLeastThreadedCopy = 256 * kKiB;
constexpr int64_t kLargestDirectUpload = 256 * kKiB;
constexpr int64_t kLargestDirectDownload = 64 * kKiB;

void copy_on_host(const View& to, const View& from) {
  if (from.bytes() < kLeastThreadedCopy && to.is_contiguous() && from.is_contiguous()) {
    std::memcpy(to.data, from.data, from.bytes());
  } else {
    copy_with_torch(to, from, c10::kCPU);
  }
}

template <class Work>
void keep_best_time(double& seconds, const Work& work) {
  for (int run = 0; run < 3; ++run) {
    const auto start = Clock::now();
    work();
    seconds = std::min(seconds, std::chrono::duration<double>(Clock::now() - start).count());
  }
}

// What it takes to pin some memory, and to copy it.
struct RouteTimes {
  double import_seconds = HUGE_VAL;
  double copy_seconds = HUGE_VAL;
  Clock::time_point next_measurement;
  std::chrono::seconds interval{2};
};

class HostLink final : public Link {
 public:
  explicit HostLink(Context& context) : context_(context), features_(context.info().features) {}

  void end(bool failed) override {
    if (!failed) {
      drain(0);
      return;
    }
    try {
      context_.queue.wait_idle();  // imported memory must outlive the kernels that use it
    } catch (const std::exception&) {
      if (context_.device.is_lost()) context_.queue.abandon();
    }
    in_flight_.clear();
  }

  Reach reach(const View& view) override {
    if (find_resident(view)) return Reach::InPlace;
    return can_import(view) && view.extent() >= kLeastImport ? Reach::Imported : Reach::Staged;
  }

  std::optional<Span> locate(const View& view) override {
    if (auto span = find_resident(view)) return span;
    return can_import(view) ? import(view) : std::nullopt;
  }

  Span stage(const Boxes& boxes, Scope& scope) override {
    const View& first = boxes.front();
    const int64_t bytes = count_staged(boxes);
    const int64_t offset = staging_offset(boxes);
    const auto allocate = [&](vulkan::Pool& pool) {
      return scope.hold(pool.allocate(offset + bytes)) + offset;
    };
    const auto copied_through = [&](const Span& mapped) {
      if (first.reads()) gather(boxes, mapped.mapped(), copy_on_host);
      // Even if only kernels write it: a line that the CPU still holds could overwrite their work.
      mapped.buffer->flush(mapped.offset, bytes);
      if (first.writes()) {
        scope.after_submission.emplace_back([boxes, mapped, bytes] {
          mapped.buffer->invalidate(mapped.offset, bytes);
          scatter(boxes, mapped.mapped(), copy_on_host);
        });
      }
      return mapped;
    };
    if (features_.unified_memory || (!first.reads() && bytes <= kLargestDirectDownload)) {
      return copied_through(allocate(context_.staging_pool));
    }
    if (features_.mapped_video && !first.writes() && bytes <= kLargestDirectUpload) {
      return copied_through(allocate(context_.resident_pool));
    }

    const std::optional<Span> imported = import_for_transfer(boxes, bytes);
    const Span host = imported ? *imported : copied_through(allocate(context_.staging_pool));
    const Span mirror = allocate(context_.video_pool);
    if (first.reads()) context_.queue.upload(host, mirror, bytes);
    if (first.writes()) {
      scope.after_kernels.emplace_back([=, this] { context_.queue.download(mirror, host, bytes); });
    }
    return mirror;
  }

  int64_t staging_budget() const override { return kChunkBytes; }

  // Without resizable BAR, kernels read resident tensors across the bus: 2 GiB take up to 0.5 s.
  double most_flops() const override {
    const bool across_bus = !features_.unified_memory && !features_.mapped_video;
    return across_bus ? 2 * kGiB * vulkan::kFlopsPerByte : HUGE_VAL;
  }

  void submit(Scope scope) override {
    const auto ticket = context_.queue.submit();
    in_flight_.emplace_back(ticket, std::move(scope));
    drain(kChunksInFlight);
  }

  void trim() override { drain(0); }

 private:
  void drain(size_t left) {
    for (; in_flight_.size() > left; in_flight_.pop_front()) {
      context_.queue.wait(in_flight_.front().first);
      for (const auto& step : in_flight_.front().second.after_submission) step();
    }
  }

  std::optional<Span> find_resident(const View& view) const {
    const auto range = resident_ranges().find(view.data);
    if (!range || range->context != &context_ || !range->span.buffer) return std::nullopt;
    return range->span;
  }

  // A view with wide gaps does not repay pinning them.
  bool can_import(const View& view) const {
    return features_.unified_memory && features_.host_import &&
           (!context_.info().tuning.pins_imports || view.extent() <= 8 * view.bytes());
  }

  // An import lasts for one call. A cached one could outlive the storage, whose address is reused.
  std::optional<Span> import(const View& view) const {
    const uint64_t alignment = context_.info().host_import_alignment;
    const uint64_t offset = reinterpret_cast<uintptr_t>(view.data) % alignment;
    auto buffer = context_.queue.retrying([&] {
      return vulkan::Buffer::import_host(context_.device, view.data - offset,
                                         round_up(offset + view.extent(), alignment));
    });
    if (!buffer) return std::nullopt;
    return Span{.buffer = std::move(buffer), .offset = offset};
  }

  // Lets the bus copy straight from or to the tensor, if pinning it costs less than copying it.
  std::optional<Span> import_for_transfer(const Boxes& boxes, int64_t bytes) {
    if (!features_.host_import || bytes < kMiB) return std::nullopt;
    View whole = boxes.front();
    const std::byte* next = whole.data;
    for (const View& box : boxes) {
      if (box.data != next || !box.is_contiguous()) return std::nullopt;
      next += box.bytes();
    }
    const int64_t copies = whole.access == Access::Update ? 2 : 1;
    // The sample must not need more memory than the transfer itself.
    const auto sample_bytes =
        static_cast<int64_t>(std::bit_floor<uint64_t>(std::min(bytes, kChunkBytes)));
    const bool cheaper = import_cost_in_copies(sample_bytes) < static_cast<double>(copies);
    if (vulkan::tuned("import_for_transfer", cheaper ? 1 : 0) == 0) return std::nullopt;
    whole.sizes = {bytes / whole.item_size};
    whole.strides = {1};
    return import(whole);
  }

  // It turns on the driver, the CPU and the hypervisor. Other work on the CPU can slow a threaded
  // copy greatly, so the best times count, of measurements at doubling intervals.
  double import_cost_in_copies(int64_t bytes) {
    RouteTimes& times = route_times_[{at::get_num_threads(), bytes}];
    if (Clock::now() >= times.next_measurement) {
      measure_routes(times, bytes);
      times.next_measurement = Clock::now() + times.interval;
      times.interval *= 2;
    }
    return times.import_seconds / times.copy_seconds;
  }

  void measure_routes(RouteTimes& times, int64_t bytes) {
    std::vector<std::byte> sample(bytes, std::byte{1});
    const View plain{.data = sample.data(), .sizes = {bytes}};
    const vulkan::Block staging = context_.staging_pool.allocate(bytes);
    const View staged = plain.packed_at(staging.span().mapped());
    keep_best_time(times.copy_seconds, [&] { copy_on_host(staged, plain); });
    if (import(plain)) keep_best_time(times.import_seconds, [&] { import(plain); });
  }

  Context& context_;
  const vulkan::Features& features_;
  std::deque<std::pair<vulkan::Queue::Ticket, Scope>> in_flight_;
  std::map<std::pair<int, int64_t>, RouteTimes> route_times_;  // by threads and bytes
};

}  // namespace

std::unique_ptr<Link> make_host_link(Context& context) {
  return std::make_unique<HostLink>(context);
}

}  // namespace gpuops::interop
