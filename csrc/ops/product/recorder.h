// Binds one matrix product, and records its kernels.
#pragma once

#include "ops/product/binding.h"
#include "ops/product/plan.h"

namespace gpuops::ops::product {

class Recorder {
 public:
  // One plan serves the whole product, so that its bits do not depend on how it is cut.
  Recorder(runtime::Launch& launch, const Product& product, const Shape& shape, const Plan& plan,
           bool on_device);

  // Products that touch nothing of each other's run side by side, if they fit one submission.
  static void record(runtime::Launch& launch, std::span<Recorder> recorders);

 private:
  struct Piece {
    shader::Parameters p;
    int64_t tiles;
    Address prepared = 0;      // the ranges, or the quantized `a`
    Address parts = 0;         // the splits' sums
    bool is_prepared = false;  // by an earlier product
  };

  Bound bind_a(const Product& product);
  void bind_adapter(const Adapter& adapter);
  void specialize_for_layout(bool on_device);
  bool has_huge_batch_stride() const;
  double flops(int64_t batches, int64_t rows, int64_t columns) const;
  double flops_of_rows(int64_t batches, int64_t columns) const;
  void record_in_pieces();
  Piece piece(runtime::Chunk batches, runtime::Chunk rows, runtime::Chunk columns);
  std::optional<Address> find_prepared(int64_t rows, uint32_t block);
  Address room_to_prepare(int64_t rows, uint32_t block, int64_t bytes);
  // The three stages of a piece. Each makes `order` independent once it has dispatched.
  void prepare(const Piece& piece, runtime::Order& order);
  void multiply(const Piece& piece, runtime::Order& order);
  void sum_splits(const Piece& piece, runtime::Order& order);

  runtime::Launch& launch_;
  Shape shape_;
  Plan plan_;
  Prepared* prepared_;
  Bound result_;
  Bound a_;
  Bound b_;
  Bound addend_;
  std::array<Bound, 2> adapters_;
  shader::Parameters whole_{};
  shader::Extras extras_{};
};

}  // namespace gpuops::ops::product
