// Records the elementwise kernels.
#include <c10/util/accumulate.h>

#include "ops/aten/elementwise/op.h"
#include "ops/meanings.h"
#include "shaders/elementwise/transpose.comp"

namespace gpuops::ops::elementwise {
namespace {

constexpr int64_t kMostOffset = INT32_MAX;

int64_t bytes_of(uint32_t type) {
  if (type == ABSENT || type == shader::SCALAR || type == shader::INDEX) return 0;
  if (type == INT64) return 8;
  return type == FLOAT32 || type == INT32 ? 4 : type <= BFLOAT16 || type == INT16 ? 2 : 1;
}

// Whether every vector of the innermost dimension is aligned, in each operand that has one.
bool takes_vectors(const Map& map, int64_t items) {
  if (map.sizes.size() > 1 && map.sizes[0] % items != 0) return false;
  return std::ranges::all_of(map.operands, [&](const Operand& operand) {
    const int64_t bytes = bytes_of(operand.type);
    if (bytes == 0 || operand.strides[0] == 0) return true;
    uint64_t offsets = operand.address;
    for (size_t d = 1; d < map.sizes.size(); ++d) offsets |= operand.strides[d];
    return operand.strides[0] == bytes && offsets % (items * bytes) == 0;
  });
}

int64_t last_offset(const Map& map, const Operand& operand) {
  int64_t offset = 0;
  for (size_t d = 0; d < std::min(operand.strides.size(), map.sizes.size()); ++d) {
    offset += (map.sizes[d] - 1) * operand.strides[d];
  }
  return offset;
}

// If it adds two tensors of whole vectors, and does no more.
std::optional<Sum> as_sum(const Map& map, int64_t vectors) {
  const auto& [result, a, b, alpha] = map.operands;
  const auto is_plain = [&](const Operand& operand) {
    return operand.type == map.operands[0].type && operand.strides[0] == bytes_of(operand.type);
  };
  if (map.op != shader::ADD || !map.real || map.sizes.size() != 1 || alpha.type != shader::SCALAR ||
      alpha.address != std::bit_cast<uint32_t>(1.0F) || !is_plain(result) || !is_plain(a) ||
      !is_plain(b) || vectors * 16 != map.sizes[0] * result.strides[0]) {
    return std::nullopt;
  }
  const uint64_t bytes = vectors * 16;
  return Sum{result.type, {a.address, bytes}, {b.address, bytes}, {result.address, bytes}};
}

// The dimension along which a plain copy's source is contiguous, if its target is so along another,
// and the two fill a good part of a tile.
std::optional<size_t> transposed_dimension(const Map& map) {
  const Operand& to = map.operands[0];
  const Operand& from = map.operands[1];
  const int64_t bytes = bytes_of(to.type);
  if (map.op != shader::COPY || from.type != to.type || (bytes != 2 && bytes != 4) ||
      to.strides[0] != bytes || from.strides[0] <= bytes) {
    return std::nullopt;
  }
  for (size_t d = 1; d < map.sizes.size(); ++d) {
    if (from.strides[d] == bytes && map.sizes[0] * map.sizes[d] >= 1024) return d;
  }
  return std::nullopt;
}

void dispatch_transpose(runtime::Launch& launch, const Map& map, size_t dim) {
  namespace tiled = shaders::transpose;
  static_assert(tiled::MAX_DIMS == shader::MAX_DIMS);
  const Operand& to = map.operands[0];
  const Operand& from = map.operands[1];
  const auto bits_for = [](int64_t size) -> uint32_t { return std::bit_width(u32(size - 1)); };
  // Square, unless one side is short.
  const uint32_t height_bits = std::min(bits_for(map.sizes[dim]), tiled::TILE_BITS / 2);
  const uint32_t width_bits = std::min(bits_for(map.sizes[0]), tiled::TILE_BITS - height_bits);
  tiled::Parameters p{.to = to.address, .from = from.address, .width_bits = width_bits, .tiles = 1};
  std::ranges::fill(p.sizes, 1);
  for (size_t d = 0; d < map.sizes.size(); ++d) {
    const size_t own = d == 1 ? dim : d == dim ? 1 : d;
    p.sizes[d] = u32(map.sizes[own]);
    p.to_strides[d] = u32(to.strides[own]);
    p.from_strides[d] = u32(from.strides[own]);
    const uint32_t bits = d == 0 ? width_bits : d == 1 ? tiled::TILE_BITS - width_bits : 0;
    p.tiles *= ((p.sizes[d] - 1) >> bits) + 1;
  }
  launch.dispatch(tiled::transpose({.THREADS = workgroup_size(launch.device(), 256),
                                    .BYTES = bytes_of(to.type)}),
                  p, p.tiles);
}

void dispatch(runtime::Launch& launch, const Map& map) {
  int64_t widest = 2;
  for (const Operand& operand : map.operands) widest = std::max(widest, bytes_of(operand.type));
  const int64_t items = 16 / widest;
  const int64_t count = c10::multiply_integers(map.sizes);
  const int64_t vectors = takes_vectors(map, items) ? count / items : 0;

  shader::Parameters parameters{.extra = map.extra,
                                .dims = u32(std::ssize(map.sizes)),
                                .vectors = u32(vectors),
                                .threads = u32(count - vectors * (items - 1))};
  for (size_t d = 0; d + 1 < map.sizes.size(); ++d) parameters.sizes[d] = u32(map.sizes[d]);
  for (size_t i = 0; i < shader::OPERANDS; ++i) {
    const Operand& operand = map.operands[i];
    parameters.addresses[i] = operand.address;
    std::ranges::transform(operand.strides, &parameters.strides[i * shader::MAX_DIMS], u32);
    if (const int64_t bytes = bytes_of(operand.type)) {
      launch.declare(operand.address, last_offset(map, operand) + bytes, i == 0, count * bytes);
    }
  }
  if (const auto dim = transposed_dimension(map)) {
    dispatch_transpose(launch, map, *dim);
    return;
  }
  if (const auto sum = as_sum(map, vectors)) launch.describe(*sum);
  const uint32_t threads = workgroup_size(launch.device(), 256);
  const auto& shader = map.real ? shader::map_reals : shader::map_integers;
  launch.dispatch(shader({.THREADS = threads,
                          .TYPE = map.operands[0].type,
                          .OP = map.op,
                          .TYPE_A = map.operands[1].type,
                          .TYPE_B = map.operands[2].type,
                          .TYPE_C = map.operands[3].type,
                          .COMMON = map.common,
                          .ITEMS = items}),
                  parameters, ceil_div(parameters.threads, threads));
}

Map narrowed(Map map, size_t dim, int64_t start, int64_t length) {
  map.sizes[dim] = length;
  for (Operand& operand : map.operands) {
    if (!operand.strides.empty()) operand.address += start * operand.strides[dim];
    if (length == 1 && map.sizes.size() > 1 && !operand.strides.empty()) {
      operand.strides.erase(operand.strides.begin() + dim);
    }
  }
  if (length == 1 && map.sizes.size() > 1) map.sizes.erase(map.sizes.begin() + dim);
  return map;
}

// The dimension to halve, if offsets or the count would not fit 31 bits.
std::optional<size_t> oversized_dimension(const Map& map) {
  for (const Operand& operand : map.operands) {
    if (last_offset(map, operand) < kMostOffset) continue;
    size_t longest = 0;
    const auto reach = [&](size_t d) { return (map.sizes[d] - 1) * operand.strides[d]; };
    for (size_t d = 0; d < operand.strides.size(); ++d) {
      if (reach(d) > reach(longest)) longest = d;
    }
    return longest;
  }
  return std::nullopt;
}

// Splits a map until it fits the kernel's dimensions and 32-bit offsets.
void dispatch_parts(runtime::Launch& launch, const Map& map) {
  if (map.sizes.size() > shader::MAX_DIMS) {
    const size_t dim = std::min_element(map.sizes.begin() + 1, map.sizes.end()) - map.sizes.begin();
    for (int64_t i = 0; i < map.sizes[dim]; ++i) dispatch_parts(launch, narrowed(map, dim, i, 1));
  } else if (const auto dim = oversized_dimension(map)) {
    const int64_t size = map.sizes[*dim];
    const int64_t half = size > 64 ? round_up(size / 2, 16) : size / 2;  // keeps vectors aligned
    dispatch_parts(launch, narrowed(map, *dim, 0, half));
    dispatch_parts(launch, narrowed(map, *dim, half, size - half));
  } else {
    dispatch(launch, map);
  }
}

}  // namespace

void launch_map(c10::Device device, Map map) {
  if (c10::multiply_integers(map.sizes) == 0) return;
  if (map.sizes.empty()) {
    map.sizes = {1};
    for (Operand& operand : map.operands) operand.strides = {0};
  }
  runtime::Launch launch(device, runtime::Overlap::WhenDisjoint);
  const bool divides = map.op == shader::DIV_TRUNC || map.op == shader::DIV_FLOOR ||
                       map.op == shader::REMAINDER || map.op == shader::FMOD;
  if (divides && !map.real) map.extra = launch.fault_slot("ZeroDivisionError: integer division");
  dispatch_parts(launch, map);
  launch.finish();
}

Operand scalar_operand(const at::Scalar& value, bool real) {
  return {.type = shader::SCALAR,
          .address = real ? std::bit_cast<uint32_t>(static_cast<float>(value.toDouble()))
                          : static_cast<uint64_t>(value.toLong())};
}

}  // namespace gpuops::ops::elementwise
