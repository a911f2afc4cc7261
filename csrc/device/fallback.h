// Runs an ATen op that has no kernel on the CPU, and counts it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace gpuops::device {

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Runs `work`, which does an op on the CPU by other means, unless that is forbidden.
void fall_back_by(const std::string& name, const std::string& dtypes,
                  c10::function_ref<void()> work);

}  // namespace gpuops::device
