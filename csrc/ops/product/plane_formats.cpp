// The formats of shaders/formats/planes.glsl, which hold other libraries' weights without loss.
#include "ops/product/packed.h"

namespace gpuops::ops::product {
namespace {

namespace planes = shaders::planes;

template <uint32_t kLowBits, uint32_t kHighBits, uint32_t kLevels, uint32_t kTerms>
Packed describe(const Checker& check, at::TensorList fields, const c10::SymInt& columns) {
  using namespace planes;
  TORCH_CHECK(fields.size() == 2, check.op(), ": expected data and scale, got ", fields.size(),
              " tensors");
  const Tensor& data = fields[0];
  const Tensor& scale = fields[1];
  check.dtype("data", data, at::kChar);
  check.dtype("scale", scale, at::kByte);
  TORCH_CHECK(data.dim() == 3, check.op(), ": expected data of 3 dimensions, got ",
              data.sym_sizes());
  constexpr bool kGrouped = kTerms == FLOAT;
  const int64_t unit = kGrouped ? data.sym_size(2).guard_int(__FILE__, __LINE__) : 16;
  const int64_t block = kGrouped ? unit * 8 / kLowBits : BLOCK_COLUMNS(kTerms);
  TORCH_CHECK(block > 0 && block % 32 == 0 && columns >= 0 && columns % block == 0, check.op(),
              ": expected whole blocks of a multiple of 32 columns, got ", columns,
              " in blocks of ", block);
  const c10::SymInt units = (columns * (kLowBits + kHighBits) + (8 * unit - 1)) / (8 * unit);
  check.shape("data", data, {data.sym_size(0), units, unit});
  check.shape("scale", scale,
              {data.sym_size(0), columns / block, kGrouped ? 4 : int64_t{RECORD_BYTES(kTerms)}});
  const uint32_t format = kLowBits << LOW_SHIFT | kHighBits << HIGH_SHIFT |
                          kLevels << LEVELS_SHIFT | kTerms << TERMS_SHIFT;
  const bool has_integers = !kGrouped && kLevels <= IQ4;
  const int64_t scaled_together = kTerms == BYTE_FOR_16 || kTerms == NIBBLE_PAIRS ? 16 : 32;
  return {{.format = format,
           .longest_run = kLowBits == 8 ? 16 : 32,
           .group = kGrouped ? block : 32,
           .integer_block = has_integers ? scaled_together : 0},
          data,
          {scale},
          columns};
}

const Format kFormats[]{
    {"q4_0", "scale", describe<4, 0, planes::CENTERED, planes::HALF>},
    {"q4_1", "scale", describe<4, 0, planes::UNSIGNED, planes::HALVES>},
    {"q5_0", "scale", describe<4, 1, planes::CENTERED, planes::HALF>},
    {"q5_1", "scale", describe<4, 1, planes::UNSIGNED, planes::HALVES>},
    {"q8_0", "scale", describe<8, 0, planes::CENTERED, planes::HALF>},
    {"q2_k", "scale", describe<2, 0, planes::UNSIGNED, planes::NIBBLE_PAIRS>},
    {"q3_k", "scale", describe<2, 1, planes::CENTERED, planes::BYTE_FOR_16>},
    {"q4_k", "scale", describe<4, 0, planes::UNSIGNED, planes::BYTE_PAIRS>},
    {"q5_k", "scale", describe<4, 1, planes::UNSIGNED, planes::BYTE_PAIRS>},
    {"q6_k", "scale", describe<4, 2, planes::CENTERED, planes::BYTE_FOR_16>},
    {"iq4_nl", "scale", describe<4, 0, planes::IQ4, planes::HALF>},
    {"iq4_xs", "scale", describe<4, 0, planes::IQ4, planes::BYTE_FOR_32>},
    {"mxfp4", "scale", describe<4, 0, planes::FLOAT4, planes::EXPONENT>},
    {"affine4", "scale", describe<4, 0, planes::OWN_ZERO, planes::FLOAT>},
    {"centered4", "scale", describe<4, 0, planes::CENTERED, planes::FLOAT>},
    {"nf4", "scale", describe<4, 0, planes::NORMAL4, planes::FLOAT>},
    {"fp8", "scale", describe<8, 0, planes::FLOAT8, planes::FLOAT>},
};

}  // namespace
}  // namespace gpuops::ops::product
