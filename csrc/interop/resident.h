// Ordinary torch tensors over memory that kernels address in place.
#pragma once

#include <ATen/core/Tensor.h>

namespace gpuops::interop {

bool is_resident(const at::Tensor& tensor);

// The most bytes that kernels can address in one piece, on the device that serves CPU tensors.
int64_t largest_allocation();

at::Tensor empty_resident(at::IntArrayRef sizes, const at::TensorOptions& options);

// A contiguous tensor on the device of `like`, resident exactly when `like` is.
at::Tensor empty_beside(const at::Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype);

// Memory for what kernels pass to each other. On a discrete GPU a CPU tensor of it has no memory
// behind its pointer, so nothing but a kernel may touch it.
at::Tensor empty_for_kernels(at::IntArrayRef sizes, const at::TensorOptions& options);

// Whether kernels reach a CPU tensor at full speed without a copy.
bool is_reached_in_place(const at::Tensor& tensor);

// Whether torch's allocator or ours owns the storage, and not NumPy, a file or another process.
bool owns_its_memory(const at::Tensor& tensor);

}  // namespace gpuops::interop
