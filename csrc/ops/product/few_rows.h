// Hands the products of a few rows and a weight to ops/linear_rows.
#pragma once

#include "ops/product/kernels.h"

namespace gpuops::ops::product {

bool is_linear_of_few_rows(const Product& product, const Shape& shape);
// It touches nothing of the launch's other products.
void record_few_rows(runtime::Launch& launch, const Product& product, const Shape& shape);

}  // namespace gpuops::ops::product
