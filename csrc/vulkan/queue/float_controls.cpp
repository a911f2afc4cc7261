#include "vulkan/queue/float_controls.h"

#include <cstring>
#include <set>
#include <string_view>
#include <utility>

namespace gpuops::vulkan {
namespace {

// Numbers from the SPIR-V specification.
constexpr size_t kHeaderWords = 5;
constexpr uint32_t kOpExtension = 10;
constexpr uint32_t kOpExtInstImport = 11;
constexpr uint32_t kOpExtInst = 12;
constexpr uint32_t kOpEntryPoint = 15;
constexpr uint32_t kOpExecutionMode = 16;
constexpr uint32_t kOpCapability = 17;
constexpr uint32_t kOpTypeFloat = 22;
constexpr uint32_t kOpTypeVector = 23;
constexpr uint32_t kOpDecorate = 71;
constexpr uint32_t kOpGroupNonUniformFAdd = 350;
constexpr uint32_t kFpFastMathMode = 40;
constexpr uint32_t kNoContraction = 42;
constexpr uint32_t kDenormPreserveMode = 4459;
constexpr uint32_t kDenormPreserveCapability = 4464;
constexpr uint32_t kFloatControls2Capability = 6029;
// AllowRecip, AllowContract, AllowReassoc and AllowTransform, which an instruction has anyway.
constexpr uint32_t kRegrouping = 0x70008;

using Words = std::span<const uint32_t>;

template <class Visit>
void for_instructions(Words spirv, const Visit& visit) {
  for (size_t i = kHeaderWords; i < spirv.size(); i += spirv[i] >> 16)
    visit(spirv[i] & 0xFFFF, spirv.subspan(i + 1, (spirv[i] >> 16) - 1));
}

void append(std::vector<uint32_t>& spirv, uint32_t op, Words operands) {
  spirv.push_back(static_cast<uint32_t>(operands.size() + 1) << 16 | op);
  spirv.insert(spirv.end(), operands.begin(), operands.end());
}

// The results of the instructions that SignedZeroInfNanPreserve does not cover.
std::vector<uint32_t> uncovered_results(Words spirv) {
  std::set<uint32_t> float_types;
  std::set<uint32_t> precise;  // these may have no second decoration
  std::vector<uint32_t> results;
  for_instructions(spirv, [&](uint32_t op, Words operands) {
    if (op == kOpDecorate && operands[1] == kNoContraction) precise.insert(operands[0]);
    if (op == kOpTypeFloat || (op == kOpTypeVector && float_types.contains(operands[1])))
      float_types.insert(operands[0]);
    if ((op == kOpExtInst || op == kOpGroupNonUniformFAdd) && float_types.contains(operands[0]) &&
        !precise.contains(operands[1])) {
      results.push_back(operands[1]);
    }
  });
  return results;
}

}  // namespace

std::vector<uint32_t> with_float_controls(Words spirv, const DeviceInfo& device) {
  const Features& features = device.features;
  auto uncovered = features.float_controls ? uncovered_results(spirv) : std::vector<uint32_t>();
  bool lacks_extension = !uncovered.empty();
  std::vector<uint32_t> changed(spirv.begin(), spirv.begin() + kHeaderWords);
  const bool asks_for_denormals = features.half_denormals && !device.tuning.keeps_denormals;
  if (asks_for_denormals) append(changed, kOpCapability, std::array{kDenormPreserveCapability});
  if (lacks_extension) append(changed, kOpCapability, std::array{kFloatControls2Capability});
  for_instructions(spirv, [&](uint32_t op, Words operands) {
    if (op == kOpExtInstImport && std::exchange(lacks_extension, false)) {
      constexpr std::string_view kName = "SPV_KHR_float_controls2";
      std::array<uint32_t, kName.size() / 4 + 1> name{};
      std::memcpy(name.data(), kName.data(), kName.size());
      append(changed, kOpExtension, name);
    }
    append(changed, op, operands);
    if (op == kOpEntryPoint && asks_for_denormals)
      append(changed, kOpExecutionMode, std::array{operands[1], kDenormPreserveMode, 16U});
    if (op != kOpDecorate) return;
    for (const uint32_t result : std::exchange(uncovered, {}))
      append(changed, kOpDecorate, std::array{result, kFpFastMathMode, kRegrouping});
  });
  return changed;
}

}  // namespace gpuops::vulkan
