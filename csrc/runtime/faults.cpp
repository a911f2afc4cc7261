#include "runtime/faults.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "shaders/common/interface.h"

namespace gpuops::runtime {
namespace {

using shaders::common::Fault;

constexpr const char* kEarlier = " (found on the GPU during an earlier call)";
constexpr size_t kSlots = 64;
// Threads take the pages after the shared one in turn, so some may have one between them.
constexpr size_t kPages = 128;
constexpr size_t kSharedPage = 0;

std::atomic<uint64_t> last_serial{0};
// By reader and writer: the latest serial of which the one has seen results of the other.
std::array<std::array<std::atomic<uint64_t>, kPages>, kPages> heeded;

size_t own_page() {
  static std::atomic<size_t> threads{0};
  thread_local const size_t page = 1 + threads++ % (kPages - 1);
  return page;
}

}  // namespace

Origin origin_here() {
  return last_serial * kPages + own_page();
}

void heed(Origin origin) {
  const size_t writer = origin % kPages;
  auto& own = heeded[own_page()];
  if (writer == own_page() || origin / kPages <= own[writer]) return;
  for (size_t page = 0; page < kPages; ++page)
    own[page] = std::max(own[page].load(), heeded[writer][page].load());
  own[writer] = origin / kPages;
}

const uint64_t Faults::kBytes = kPages * kSlots * sizeof(Fault);

Faults::Faults(std::shared_ptr<vulkan::Buffer> records) : records_(std::move(records)) {
  std::memset(records_->mapped(), 0, kBytes);
}

Faults::Use Faults::use(const char* message, bool is_personal) {
  const size_t slot = std::ranges::find(messages_, message) - messages_.begin();
  TORCH_INTERNAL_ASSERT(slot < kSlots);
  if (slot == messages_.size()) messages_.push_back(message);
  const Use use{is_personal ? own_page() : kSharedPage, slot, ++last_serial};
  note(use);
  return use;
}

void Faults::use_again(const Use& use) {
  note(use);
  heed(use.serial * kPages + use.page);
}

void Faults::note(const Use& use) {
  const auto found = std::ranges::find_if(
      open_, [&](const Use& other) { return other.page == use.page && other.slot == use.slot; });
  if (found == open_.end()) {
    open_.push_back(use);
  } else {
    found->serial = std::min(found->serial, use.serial);
  }
}

vulkan::Span Faults::span_of(const Use& use) const {
  return {.buffer = records_, .offset = (use.page * kSlots + use.slot) * sizeof(Fault)};
}

bool Faults::is_raised(const Use& use) const {
  const auto* records = reinterpret_cast<const volatile Fault*>(records_->mapped());
  return records[use.page * kSlots + use.slot].raised != 0;
}

std::optional<Faults::Use> Faults::find() const {
  for (const size_t page : {kSharedPage, own_page()}) {
    for (size_t slot = 0; slot < messages_.size(); ++slot) {
      if (const Use use{page, slot, 0}; is_raised(use)) return use;
    }
  }
  for (const Use& use : open_) {
    if (use.serial <= heeded[own_page()][use.page] && is_raised(use)) return use;
  }
  return std::nullopt;
}

void Faults::raise(const Use& use) {
  auto* record = reinterpret_cast<volatile Fault*>(span_of(use).mapped());
  record->raised = 0;
  std::string message = messages_[use.slot];
  TORCH_CHECK(message.find("{}") != std::string::npos, message, kEarlier);
  for (const int64_t value : {record->index, record->limit}) {
    message.replace(message.find("{}"), 2, std::to_string(value));
  }
  C10_THROW_ERROR(IndexError, message + kEarlier);
}

void Faults::forget_harmless_uses() {
  std::erase_if(open_, [&](const Use& use) { return !is_raised(use); });
}

std::vector<std::byte> Faults::saved() const {
  return {records_->mapped(), records_->mapped() + kBytes};
}

void Faults::restore(const std::vector<std::byte>& saved) {
  std::ranges::copy(saved, records_->mapped());
}

}  // namespace gpuops::runtime
