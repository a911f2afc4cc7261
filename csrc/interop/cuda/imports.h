// Gives Vulkan addresses to memory that CUDA allocated through its virtual memory API, as torch
// does with expandable segments: each physical piece is imported, and a sparse buffer joins them.
#pragma once

#include <map>

#include "interop/cuda/driver.h"
#include "runtime/context.h"
#include "runtime/interop.h"

namespace gpuops::interop::cuda {

// Every method needs the device's CUDA context to be current.
class Imports {
 public:
  Imports(Context& context, c10::Device device) : context_(context), device_(device) {}

  // Starts an op: windows are checked again before use, and are swept if torch freed any memory.
  void begin();
  std::optional<vulkan::Span> locate(const View& view);
  void clear() { windows_.clear(); }

 private:
  struct Piece;

  // Consecutive pieces. Windows never overlap.
  struct Window {
    std::vector<std::shared_ptr<Piece>> pieces;
    std::shared_ptr<const vulkan::Buffer> buffer;
    uint64_t checked_in_op = 0;
  };
  using Windows = std::map<CUdeviceptr, Window>;

  Windows::iterator drop_if_stale(Windows::iterator window);
  std::shared_ptr<Piece> import_piece(CUdeviceptr address);
  int64_t frees_by_torch() const;

  Context& context_;
  c10::Device device_;
  Windows windows_;
  uint64_t op_ = 0;
  int64_t frees_seen_ = 0;
};

}  // namespace gpuops::interop::cuda
