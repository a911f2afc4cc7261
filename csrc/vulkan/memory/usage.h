// What a pool holds and has held.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace gpuops::vulkan {

struct Tally {
  void add(uint64_t amount) {
    added += amount;
    peak = std::max(peak, current += amount);
  }
  void remove(uint64_t amount) {
    removed += amount;
    current -= amount;
  }

  uint64_t current = 0;
  uint64_t peak = 0;
  uint64_t added = 0;
  uint64_t removed = 0;
};

// Of a pool's blocks, or of the buffers that they are carved from.
struct Usage {
  struct Share {
    Tally bytes;
    Tally count;
  };

  void add(uint64_t bytes, bool is_small) {
    for (Share* share : {&all, is_small ? &small : &large}) {
      share->bytes.add(bytes);
      share->count.add(1);
    }
  }
  void remove(uint64_t bytes, bool is_small) {
    for (Share* share : {&all, is_small ? &small : &large}) {
      share->bytes.remove(bytes);
      share->count.remove(1);
    }
  }
  std::array<Tally*, 6> tallies() {
    return {&all.bytes, &all.count, &small.bytes, &small.count, &large.bytes, &large.count};
  }

  Share all;
  Share small;
  Share large;
};

}  // namespace gpuops::vulkan
