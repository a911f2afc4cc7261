// Every call of the operating system, for Linux, macOS and Windows.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

// Marks what the Python module and torch's CUDA allocator take from the library.
#if !defined(_WIN32)
#define GPUOPS_API __attribute__((visibility("default")))
#elif defined(GPUOPS_BUILDS_LIBRARY)
#define GPUOPS_API __declspec(dllexport)
#else
#define GPUOPS_API __declspec(dllimport)
#endif

namespace gpuops::platform {

// Where the Vulkan loader may be, the usual name first.
std::span<const char* const> vulkan_loaders();
// Both give null for what is not there. A library stays open.
void* open_library(const char* name);
void* find_symbol(void* library, const char* name);

size_t page_bytes();
// Whether there is memory behind all of a range that starts at a page.
bool is_mapped(void* start, size_t bytes);
// Whether a store to the address would crash. False where the system cannot tell.
bool is_write_protected(const void* address);
// Addresses that nothing else gets, with no memory behind them. Null if none are left.
void* reserve_addresses(size_t bytes);
void release_addresses(void* start, size_t bytes);

// Where this user's programs keep what they can make again.
std::filesystem::path cache_folder();

void call_in_forked_children(void (*function)());

// For the file descriptors that share memory with CUDA, which only Linux has.
void close_descriptor(int fd);
// Replaces `fd` with a duplicate numbered `least` or more, if there is room.
int renumber_descriptor(int fd, int least);

}  // namespace gpuops::platform
