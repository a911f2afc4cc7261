#include "runtime/launch.h"

#include <c10/util/strides.h>

#include <cmath>

#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"
#include "vulkan/device/speed.h"

namespace gpuops::runtime {
namespace {

constexpr int64_t kImportWindow = 256 * kMiB;

double share(int64_t bytes, int64_t budget) {
  return static_cast<double>(bytes) / static_cast<double>(budget);
}

// One view from the first byte of the boxes to the last.
View hull(const Boxes& boxes) {
  if (boxes.size() == 1) return boxes.front();
  std::byte* start = boxes.front().data;
  std::byte* end = start;
  for (const View& box : boxes) {
    start = std::min(start, box.data);
    end = std::max(end, box.data + box.extent());
  }
  return {.data = start, .sizes = {end - start}, .access = boxes.front().access};
}

}  // namespace

struct Launch::Scopes {
  // What the whole launch has bound, and then each chunk that is being recorded.
  std::array<Scope, 3> open;
  size_t depth = 0;
  Scope pending;  // bound by the chunks that have been recorded since the last submission
};

Launch::Launch(c10::Device device, Overlap overlap)
    : context_(context_for(device)),
      lock_(lock_device(context_.mutex)),
      link_(context_.link(device)),
      graph_(is_streamed() ? Graph::capturing_on(context_) : nullptr),
      scopes_(std::make_unique<Scopes>()),
      footprint_(overlap == Overlap::Never ? Footprint::exclusive() : Footprint()) {
  if (!is_streamed()) {
    context_.stream.flush();
    context_.queue.retire_completed();
    context_.raise_fault();
  }
  link_.begin();
}

Launch::~Launch() {
  if (finished_) return;
  is_streamed() ? context_.stream.unordered.add(Footprint::exclusive()) : context_.queue.discard();
  link_.end(true);
}

bool Launch::is_streamed() const {
  return &link_ == &context_.stream;
}

vulkan::Span Launch::hold_scratch(int64_t bytes) {
  vulkan::Span span = scope().hold(is_streamed() ? context_.stream.allocate(bytes)
                                                 : context_.video_pool.allocate(bytes));
  footprint_.add({span.address(), static_cast<uint64_t>(bytes)}, true);
  return span;
}

const DeviceInfo& Launch::device() const {
  return context_.info();
}

Scope& Launch::scope() {
  return scopes_->open.at(scopes_->depth);
}

std::optional<Address> Launch::locate(const View& view) {
  const auto span = link_.locate(view);
  if (!span) return std::nullopt;
  if (span->buffer) scope().buffers.push_back(span->buffer);
  declare(span->address(), view.extent(), view.writes(), view.bytes());
  return span->address();
}

std::optional<Address> Launch::locate_if_cheap(const View& view) {
  return link_.reach(view) == Reach::Staged ? std::nullopt : locate(view);
}

Address Launch::dense(const View& view) {
  return strided(view).address;
}

Strided Launch::strided(const View& view) {
  if (view.numel() == 0) return {.address = 0, .strides = view.strides};
  if (view.fits_layout()) {
    if (const auto address = locate_if_cheap(view)) return {*address, view.strides};
  }
  return {pack({view}), c10::contiguous_strides(view.sizes)};
}

std::optional<Strided> Launch::in_place(const View& view) {
  if (view.numel() == 0) return strided(view);
  const auto address = view.fits_layout() ? locate(view) : std::nullopt;
  if (!address) return std::nullopt;
  pending_traffic_ -= view.bytes();  // or each write to a large cache would fill a submission
  return Strided{*address, view.strides};
}

bool Launch::is_addressable(const View& view) {
  return view.numel() == 0 || (view.fits_layout() && link_.reach(view) == Reach::InPlace);
}

Rows Launch::rows(const View& view, Chunk chunk) {
  const View flat = view.coalesced(1);
  const int64_t leading = flat.dim() - 1;
  const auto row_bytes = static_cast<uint64_t>(flat.sizes.back() * flat.item_size);
  Rows rows{.row_stride = row_bytes, .run_length = UINT32_MAX};
  if (row_bytes == 0 || chunk.count == 0) return rows;

  const Boxes parts = boxes(flat, leading, chunk);
  const View all = hull(parts);
  const bool two_levels = leading == 2 && parts.size() + parts.front().sizes[0] > 2;
  const bool fits = flat.fits_layout() && (!two_levels || flat.sizes[1] <= INT32_MAX);
  const auto address = fits ? locate_if_cheap(all) : std::nullopt;
  if (!address) {
    rows.address = pack(parts);
    return rows;
  }
  rows.address = *address + (parts.front().data - all.data);
  if (leading > 0) rows.row_stride = flat.strides[leading - 1] * flat.item_size;
  if (two_levels) {
    rows.run_stride = flat.strides[0] * flat.item_size;
    rows.run_length = static_cast<uint32_t>(flat.sizes[1]);
    rows.first = static_cast<uint32_t>(chunk.first % flat.sizes[1]);
    rows.address -= rows.first * rows.row_stride;
  }
  return rows;
}

Address Launch::pack(const Boxes& boxes) {
  const View& first = boxes.front();
  const bool aligned = reinterpret_cast<uintptr_t>(first.data) % first.item_size == 0;
  if (aligned && link_.reach(hull(boxes)) == Reach::InPlace) return repack_on_device(boxes);
  return link_.stage(boxes, scope()).address();
}

Address Launch::repack_on_device(const Boxes& boxes) {
  const Address packed = scratch(count_staged(boxes));
  Address next = packed;
  for (const View& box : boxes) {
    const Strided own{locate(box).value_or(0), box.strides};
    const Strided dense{next, c10::contiguous_strides(box.sizes)};
    if (box.reads()) copy(dense, own, box.sizes, box.item_size);
    if (box.writes()) {
      scope().after_kernels.emplace_back([=, this] { copy(own, dense, box.sizes, box.item_size); });
    }
    next += box.bytes();
  }
  must_wait_ = true;
  return packed;
}

Address Launch::scratch(int64_t bytes) {
  return hold_scratch(bytes).address();
}

Address Launch::scratch(int64_t bytes, uint32_t fill_word) {
  const vulkan::Span span = hold_scratch(bytes);
  if (bytes == 0) return span.address();
  const auto words = static_cast<uint64_t>(round_up(bytes, 4));
  graph_ != nullptr ? graph_->add(Node{Fill{span, words, fill_word}})
                    : context_.queue.fill(span, words, fill_word);
  return span.address();
}

Address Launch::constants(std::span<const std::byte> bytes) {
  if (graph_ != nullptr) return graph_->keep_constants(bytes).address();
  const vulkan::Span span = hold_scratch(std::ssize(bytes));
  context_.queue.write(span, bytes);
  return span.address();
}

Address Launch::fault_slot(const char* message) {
  const Faults::Use use = context_.faults.use(message, is_streamed());
  if (graph_ != nullptr) graph_->note(use);
  return context_.faults.span_of(use).address();
}

void Launch::declare(Address address, int64_t extent, bool written, int64_t traffic) {
  if (graph_ != nullptr) {
    writes_outside_graph_ |= extent > 0 && graph_->watch(address) && written;
  } else if (is_streamed()) {
    Graph::rehearse_owner_of(context_, address);
  }
  footprint_.add({address, static_cast<uint64_t>(extent)}, written);
  pending_traffic_ += traffic;
}

void defer_fault(c10::Device device, const char* message, int64_t index, int64_t limit) {
  Context& context = context_for(device);
  const auto lock = lock_device(context.mutex);
  const Faults::Use use = context.faults.use(message, device.is_privateuseone());
  *reinterpret_cast<shaders::common::Fault*>(context.faults.span_of(use).mapped()) = {
      .index = index, .limit = limit, .raised = 1};
}

// How many submissions' worth of staging, importing or traffic the views are.
double Launch::load_of(c10::ArrayRef<View> views) {
  int64_t staged = 0;
  int64_t imported = 0;
  int64_t traffic = 0;
  for (const View& view : views) {
    if (view.numel() == 0) continue;
    const Reach reach = view.fits_layout() ? link_.reach(view) : Reach::Staged;
    if (reach == Reach::Staged) staged += view.bytes();
    if (reach == Reach::Imported) imported = std::max(imported, view.extent());
    traffic += view.access == Access::Update ? 2 * view.bytes() : view.bytes();
  }
  // Half, since chunks are rounded up to whole rows and tiles.
  const auto in_one_buffer = static_cast<int64_t>(device().max_allocation_bytes / 2);
  return std::max(
      {share(staged, tuned("staging_bytes", std::min(link_.staging_budget(), in_one_buffer))),
       share(imported, std::min(kImportWindow, in_one_buffer)),
       tuned("submission_bytes", 0) != 0
           ? share(traffic, tuned("submission_bytes", 0))
           : submissions_for(static_cast<double>(traffic) * vulkan::kFlopsPerByte)});
}

double Launch::submissions_for(double flops) {
  const double budget = std::min(context_.submission_flops(flops), link_.most_flops());
  return flops / static_cast<double>(tuned("submission_flops", static_cast<int64_t>(budget)));
}

int64_t Launch::step_for(int64_t count, double flops, int64_t multiple) {
  const auto pieces = static_cast<int64_t>(std::ceil(submissions_for(flops)));
  return round_up(ceil_div(count, std::max<int64_t>(pieces, 1)), multiple);
}

void Launch::for_chunks(int64_t rows, c10::ArrayRef<View> views,
                        c10::function_ref<void(Chunk)> body, ChunkRule rule) {
  if (rows == 0) return;
  const double load = std::max(load_of(views), submissions_for(rule.flops));
  const int64_t chunks =
      std::max(static_cast<int64_t>(std::ceil(load)), ceil_div(rows, rule.max_rows));
  const int64_t step = round_up(ceil_div(rows, chunks), rule.multiple);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    const double chunk_load = load * share(count, rows);
    if (pending_load_ > 0 && pending_load_ + chunk_load > 1) {
      submit();
      check_interrupt();
    }
    pending_load_ += chunk_load;
    ++scopes_->depth;
    body({.first = first, .count = count});
    scopes_->pending.absorb(scope());
    --scopes_->depth;
  }
}

void Launch::for_token_boxes(const View& tokens, c10::ArrayRef<View> views,
                             c10::function_ref<void(const View&, int64_t, int64_t)> body,
                             ChunkRule rule) {
  const int64_t length = tokens.sizes[1];
  const auto visit_boxes = [&](Chunk chunk) {
    int64_t row = chunk.first;
    for (const View& box : boxes(tokens, 2, chunk)) {
      body(box, row / length, row % length);
      row += box.sizes[0] * box.sizes[1];
    }
  };
  for_chunks(tokens.sizes[0] * length, views, visit_boxes, rule);
}

void Launch::record(const vulkan::Specialization& kernel, std::span<const std::byte> push,
                    int64_t groups, Order order, int seed_at) {
  std::any meaning = std::exchange(meaning_, {});
  const auto narrowed = std::exchange(own_footprint_, {});
  if (groups == 0 && is_streamed()) return;
  if (rehearses_) {
    context_.queue.expect(kernel);
    return;
  }
  const bool starts_op = !std::exchange(recorded_, true);
  bool independent = starts_op ? is_streamed() : order == Order::Independent;
  independent &= !std::exchange(must_wait_, false) && tuned("stream.overlap", 1) != 0;
  if (graph_ != nullptr) {
    const bool was_narrowed = std::exchange(was_narrowed_, narrowed.has_value());
    if (narrowed) independent = tuned("stream.overlap", 1) != 0;
    graph_->add(
        Node{.command = vulkan::Dispatch{kernel, {push.begin(), push.end()}, groups, independent},
             .footprint = narrowed.value_or(footprint_),
             .meaning = std::move(meaning),
             .starts_op = starts_op || narrowed || was_narrowed,
             .writes_outside = writes_outside_graph_,
             .seed_at = seed_at});
    return;
  }
  if (is_streamed()) independent = context_.stream.unordered.admit(footprint_, independent);
  for (const auto& buffer : scopes_->pending.buffers) context_.queue.use(buffer);
  for (const Scope& bound : scopes_->open) {
    for (const auto& buffer : bound.buffers) context_.queue.use(buffer);
  }
  context_.queue.dispatch(kernel, push, groups, independent, textures_);
  if (is_streamed()) context_.stream.count_command();
}

void Launch::submit() {
  for (const auto& step : scopes_->pending.after_kernels) step();
  Scope scope = std::exchange(scopes_->pending, {});
  const Pause pause{std::exchange(pending_load_, 0), std::exchange(pending_traffic_, 0)};
  must_wait_ = true;  // the next chunk may be given this one's scratch
  if (graph_ != nullptr) {
    graph_->add(pause);
  } else if (is_streamed()) {
    context_.stream.pause(pause.load, pause.traffic);
  } else {
    link_.submit(std::move(scope));
  }
}

void Launch::submit_nothing() {
  recorded_ = true;
  finish();
}

void Launch::finish() {
  scopes_->pending.absorb(scope());
  if (recorded_) {
    submit();
  } else if (!is_streamed()) {
    context_.queue.discard();
  }
  if (is_streamed() && graph_ == nullptr) context_.stream.unordered.add(footprint_);
  link_.end(false);
  finished_ = true;
  lock_.unlock();
}

}  // namespace gpuops::runtime
