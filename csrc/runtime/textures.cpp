#include "runtime/textures.h"

#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"
#include "vulkan/memory/textures.h"
#include "vulkan/settings.h"

namespace gpuops::runtime {

int64_t longest_texture_side(c10::Device device, uint32_t item_bytes) {
  const int64_t side = vulkan::Textures::longest_side(context_for(device).device, item_bytes);
  return std::min(side, vulkan::tuned("texture_side", side));
}

Textures make_textures(c10::Device device, uint32_t item_bytes,
                       const std::array<std::array<uint32_t, 3>, 2>& extents) {
  refuse_during_capture("Making a texture");
  Context& context = context_for(device);
  const auto lock = lock_device(context.mutex);
  context.stream.flush();
  const auto release = [](const vulkan::Textures* textures) {
    if (!in_forked_child()) delete textures;
  };
  Textures textures = context.queue.retrying(
      [&] { return Textures(new vulkan::Textures(context.device, item_bytes, extents), release); });
  // In a submission of its own, since that of an op is discarded if the op fails.
  try {
    context.queue.prepare(textures);
    context.queue.submit();
  } catch (...) {
    context.queue.discard();
    throw;
  }
  return textures;
}

}  // namespace gpuops::runtime
