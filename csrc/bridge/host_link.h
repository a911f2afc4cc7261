// CPU tensors: resident, imported for one call, or staged in overlapping chunks.
#pragma once

#include <memory>

#include "bridge/link.h"

namespace gpuops::bridge {

class Context;

std::unique_ptr<Link> make_host_link(Context& context);

}  // namespace gpuops::bridge
