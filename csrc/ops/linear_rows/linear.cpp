#include "ops/linear_rows/linear.h"

namespace gpuops::ops::linear_rows {

Linear::Linear(const DeviceInfo& device, const Kernel& kernel, const shader::Parameters& p)
    : device(&device), kernel(runtime::with_traits(kernel, device)), p(p) {
  extras.parts[0] = p.part;
  const int64_t bytes = item_bytes(kernel.TYPE);
  this->kernel.WHOLE_VECTORS = (p.a | (p.a_row | p.k) * bytes) % 16 == 0;
}

runtime::Addresses Linear::operands() const {
  runtime::Addresses all{p.norm_weight, p.choices, extras.shares, extras.operands[0],
                         extras.operands[1]};
  for (uint32_t i = 0; i < parts; ++i) {
    const shader::Part& part = extras.parts[i];
    all.append({part.codes, part.terms[0], part.terms[1], part.addend, extras.adapters[i].hidden,
                extras.adapters[i].up, extras.outlets[i].slots.positions});
  }
  return all;
}

vulkan::Call<shader::Parameters, shader::Constants> Linear::lowered(runtime::Keep keep) const {
  vulkan::Call<shader::Parameters, shader::Constants> call{kernel, p, 0};
  c10::SmallVector<int64_t, shader::MOST_PARTS> pairs;
  for (uint32_t i = 0; i < (kernel.TWINS ? 1 : parts); ++i) {
    const int64_t n = extras.parts[i].n;
    pairs.push_back(kernel.TWINS ? n : round_up(n, 2 * kernel.GAP) / 2);
  }
  const int64_t row_tiles = ceil_div(p.m, kernel.TILE_M);
  call.p.turns = u32(turns_for(*device, kernel, row_tiles, pairs));
  std::array<int64_t, shader::MOST_PARTS> starts{};
  for (size_t i = 0; i < pairs.size(); ++i) {
    starts.at(i) = call.groups;
    call.groups += count_tiles(kernel, pairs[i], call.p.turns);
  }
  call.groups *= row_tiles;
  call.kernel.SECOND_PART = starts[1];
  call.kernel.THIRD_PART = starts[2];
  call.kernel.FOURTH_PART = starts[3];

  call.p.part = extras.parts[0];
  const bool is_plain = parts == 1 && !kernel.ADAPTED && kernel.SHARE_TYPE == ABSENT &&
                        kernel.NORM_LANES == 0 && kernel.EPILOGUE == shader::NOTHING &&
                        kernel.INDEX_BYTES == 0;
  if (!is_plain) call.p.extras = keep(std::as_bytes(std::span(&extras, 1)));
  return call;
}

void Linear::dispatch(runtime::Launch& launch, runtime::Order order) const {
  const auto call = lowered([&](auto bytes) { return launch.constants(bytes); });
  runtime::Addresses reads = operands();
  reads.push_back(p.a);
  launch.describe(*this, reads, {p.part.result});
  launch.dispatch(call.kernel, call.p, call.groups, order);
}

}  // namespace gpuops::ops::linear_rows
