#include "interop/cuda/imports.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>

#include "vulkan/counters.h"

namespace gpuops::interop::cuda {
namespace {

// A reference to the physical allocation that is mapped at an address, if one is.
class Retained {
 public:
  explicit Retained(CUdeviceptr address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): CUDA's pointers are integers
    void* pointer = reinterpret_cast<void*>(address);
    if (driver().cuMemRetainAllocationHandle(&handle_, pointer) != CUDA_SUCCESS) handle_ = 0;
  }
  ~Retained() {
    if (handle_ != 0) driver().cuMemRelease(handle_);
  }
  Retained(const Retained&) = delete;
  Retained& operator=(const Retained&) = delete;

  CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  CUmemGenericAllocationHandle handle_ = 0;
};

}  // namespace

struct Imports::Piece {
  explicit Piece(CUdeviceptr address) : allocation(address) {}
  ~Piece() {
    if (memory) vulkan::counters.imported.remove(size);
  }
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;

  // torch may unmap a piece and map other memory at its address. Holding the handle keeps its
  // value from being reused, so an equal handle means the same memory.
  bool is_current() const { return Retained(start).handle() == allocation.handle(); }

  Retained allocation;
  CUdeviceptr start = 0;
  size_t size = 0;
  std::shared_ptr<vulkan::Memory> memory;
};

int64_t Imports::frees_by_torch() const {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(c10::kCUDA));
  try {
    if (allocator != nullptr) return allocator->getDeviceStats(device_.index()).num_device_free;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it keeps no statistics
  }
  return frees_seen_ + 1;
}

void Imports::begin() {
  ++op_;
  if (windows_.empty()) return;
  const int64_t frees = frees_by_torch();
  if (std::exchange(frees_seen_, frees) == frees) return;
  for (auto window = windows_.begin(); window != windows_.end();) window = drop_if_stale(window);
}

// Returns the next window.
Imports::Windows::iterator Imports::drop_if_stale(Windows::iterator window) {
  if (std::exchange(window->second.checked_in_op, op_) == op_ ||
      std::ranges::all_of(window->second.pieces, &Piece::is_current)) {
    return std::next(window);
  }
  return windows_.erase(window);
}

std::shared_ptr<Imports::Piece> Imports::import_piece(CUdeviceptr address) {
  auto piece = std::make_shared<Piece>(address);
  int fd = -1;
  const auto ask = [&](void* answer, CUpointer_attribute question) {
    return driver().cuPointerGetAttribute(answer, question, address) == CUDA_SUCCESS;
  };
  if (piece->allocation.handle() == 0 ||
      !ask(&piece->start, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR) ||
      !ask(&piece->size, CU_POINTER_ATTRIBUTE_MAPPING_SIZE) ||
      driver().cuMemExportToShareableHandle(&fd, piece->allocation.handle(),
                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            0) != CUDA_SUCCESS) {
    return nullptr;
  }
  piece->memory = vulkan::Buffer::import_fd(context_.device, fd, piece->size);
  if (!piece->memory) return nullptr;
  vulkan::counters.imported.add(piece->size);
  return piece;
}

std::optional<vulkan::Span> Imports::locate(const View& view) {
  if (!context_.info().features.sparse_binding) return std::nullopt;
  const CUdeviceptr start = device_pointer(view.data);
  const CUdeviceptr end = start + view.extent();
  const auto first_touched = [&] {
    auto window = windows_.upper_bound(start);
    if (window == windows_.begin()) return window;
    const auto before = std::prev(window);
    return before->first + before->second.buffer->size() > start ? before : window;
  };
  for (auto window = first_touched(); window != windows_.end() && window->first < end;) {
    window = drop_if_stale(window);
  }

  // The new window takes over the pieces of those that the view touches.
  const auto first = first_touched();
  if (first != windows_.end() && first->first <= start &&
      end <= first->first + first->second.buffer->size()) {
    return vulkan::Span{.buffer = first->second.buffer, .offset = start - first->first};
  }
  Window joined{.checked_in_op = op_};
  auto next = first;
  for (CUdeviceptr address = start; address < end;) {
    if (next != windows_.end() && next->first <= address) {
      std::ranges::copy((next++)->second.pieces, std::back_inserter(joined.pieces));
    } else if (auto piece = import_piece(address)) {
      joined.pieces.push_back(std::move(piece));
    } else {
      return std::nullopt;
    }
    address = joined.pieces.back()->start + joined.pieces.back()->size;
  }
  std::vector<std::shared_ptr<vulkan::Memory>> memories;
  memories.reserve(joined.pieces.size());
  for (const auto& piece : joined.pieces) memories.push_back(piece->memory);
  joined.buffer = vulkan::Buffer::join(context_.device, context_.queue, std::move(memories));
  if (!joined.buffer) return std::nullopt;

  const CUdeviceptr base = joined.pieces.front()->start;
  windows_.erase(first, next);
  return vulkan::Span{.buffer = windows_.emplace(base, std::move(joined)).first->second.buffer,
                      .offset = start - base};
}

}  // namespace gpuops::interop::cuda
