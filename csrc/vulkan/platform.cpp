#include "vulkan/platform.h"

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <utility>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace gpuops::platform {

std::span<const char* const> vulkan_loaders() {
#if defined(_WIN32)
  static constexpr std::array kNames{"vulkan-1.dll"};
#elif defined(__APPLE__)
  // dlopen searches neither the Vulkan SDK's folder nor Homebrew's.
  static constexpr std::array kNames{"libvulkan.1.dylib",
                                     "/usr/local/lib/libvulkan.1.dylib",
                                     "/opt/homebrew/lib/libvulkan.1.dylib",
                                     "libMoltenVK.dylib",
                                     "/usr/local/lib/libMoltenVK.dylib",
                                     "/opt/homebrew/lib/libMoltenVK.dylib"};
#else
  static constexpr std::array kNames{"libvulkan.so.1"};
#endif
  return kNames;
}

std::filesystem::path cache_folder() {
#if defined(_WIN32)
  constexpr std::pair kUsual{"LOCALAPPDATA", ""};
#elif defined(__APPLE__)
  constexpr std::pair kUsual{"HOME", "Library/Caches"};
#else
  constexpr std::pair kUsual{"HOME", ".cache"};
#endif
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", ""}, kUsual}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / below;
  }
  std::error_code none;
  return std::filesystem::temp_directory_path(none);
}

#ifdef _WIN32

namespace {

MEMORY_BASIC_INFORMATION region_at(const void* address) {
  MEMORY_BASIC_INFORMATION region{};
  VirtualQuery(address, &region, sizeof region);
  return region;
}

}  // namespace

void* open_library(const char* name) {
  return LoadLibraryA(name);
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

size_t page_bytes() {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

bool is_mapped(void* start, size_t bytes) {
  for (size_t checked = 0; checked < bytes;) {
    const MEMORY_BASIC_INFORMATION region = region_at(static_cast<std::byte*>(start) + checked);
    if (region.State != MEM_COMMIT) return false;
    checked += region.RegionSize;
  }
  return true;
}

bool is_write_protected(const void* address) {
  return (region_at(address).Protect & (PAGE_READONLY | PAGE_EXECUTE_READ)) != 0;
}

void* reserve_addresses(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS);
}

void release_addresses(void* start, size_t /*bytes*/) {
  VirtualFree(start, 0, MEM_RELEASE);
}

void call_in_forked_children(void (* /*function*/)()) {}

void close_descriptor(int /*fd*/) {}

int renumber_descriptor(int fd, int /*least*/) {
  return fd;
}

#else

void* open_library(const char* name) {
  return dlopen(name, RTLD_NOW | RTLD_LOCAL);
}

void* find_symbol(void* library, const char* name) {
  return dlsym(library, name);
}

size_t page_bytes() {
  return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

bool is_mapped(void* start, size_t bytes) {
  return msync(start, bytes, MS_ASYNC) == 0;
}

bool is_write_protected([[maybe_unused]] const void* address) {
#ifdef __linux__
  // The kernel adds 0 to the word atomically, and reports the fault that a store would raise.
  const uintptr_t word = reinterpret_cast<uintptr_t>(address) / 4 * 4;
  uint32_t unwatched = 0;
  return syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) < 0 &&
         errno == EFAULT;
#else
  return false;
#endif
}

void* reserve_addresses(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

void release_addresses(void* start, size_t bytes) {
  munmap(start, bytes);
}

void call_in_forked_children(void (*function)()) {
  pthread_atfork(nullptr, nullptr, function);
}

void close_descriptor(int fd) {
  close(fd);
}

int renumber_descriptor(int fd, int least) {
  if (const int duplicate = fcntl(fd, F_DUPFD_CLOEXEC, least); duplicate >= 0) {
    close(std::exchange(fd, duplicate));
  }
  return fd;
}

#endif

}  // namespace gpuops::platform
