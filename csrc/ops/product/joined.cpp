#include "ops/product/joined.h"

#include <ATen/ops/empty.h>

#include "ops/product/kernels.h"

namespace gpuops::ops::product {
namespace {

Matrices flipped(const Tensor& matrix) {
  return transposed(matrices(matrix));
}

Product product_of(uint32_t type, const Tensor& result, Matrices a, Matrices b, float alpha = 1) {
  return {.type = type,
          .result = matrices(result, runtime::Access::Write),
          .a = std::move(a),
          .b = std::move(b),
          .alpha = alpha};
}

// [input, hidden] @ [weight, adapter]^T, or backward the same without the transposition.
Product through(const Layer& layer, const Tensor& result, const Tensor& input, const Tensor& hidden,
                bool forward) {
  const auto oriented = [&](const Tensor& matrix) {
    return forward ? flipped(matrix) : matrices(matrix);
  };
  const Tensor& adapter = forward ? layer.up : layer.down;
  const uint32_t type = float_type(input);
  if (!layer.has_weight()) return product_of(type, result, matrices(hidden), oriented(adapter));
  Product product = product_of(type, result, matrices(input), oriented(layer.weight));
  if (layer.packed) product.packed = {layer.packed->aligned(), forward};
  if (hidden.defined()) product.adapter = {matrices(hidden), oriented(adapter)};
  return product;
}

void launch_all(const Tensor& like, std::vector<Product>& products) {
  launch_products(like.device(), products);
  products.clear();
}

}  // namespace

std::vector<Tensor> project(const Tensor& x, std::span<Layer> layers, uint32_t epilogue,
                            bool may_quantize_x) {
  std::vector<Product> products;
  Prepared of_x{x.device()};
  for (Layer& layer : layers) {
    if (!layer.down.defined()) continue;
    layer.hidden = at::empty({x.size(0), layer.down.size(0)}, x.options());
    products.push_back(product_of(float_type(x), layer.hidden,
                                  matrices(layer.dropped.defined() ? layer.dropped : x),
                                  flipped(layer.down), layer.scale));
    if (!layer.dropped.defined()) products.back().prepared = &of_x;
  }
  launch_all(x, products);

  std::vector<Tensor> results;
  for (const Layer& layer : layers) {
    const bool is_gated = epilogue != shader::ADDED && !results.empty();
    if (is_gated) {
      launch_all(x, products);
    } else {
      results.push_back(at::empty({x.size(0), layer.outputs()}, x.options()));
    }
    Product& product = products.emplace_back(through(layer, results.back(), x, layer.hidden, true));
    if (layer.has_weight()) product.prepared = &of_x;
    if (product.packed) product.packed->may_quantize_a = may_quantize_x;
    if (is_gated) product.epilogue = epilogue;
    const Tensor& addend = is_gated ? results.back() : layer.addend;
    if (addend.defined()) product.addend = matrices(addend);
  }
  launch_all(x, products);
  return results;
}

void project_backward(const Tensor& x, std::span<const Layer> layers, at::TensorList upstream,
                      const Tensor& of_x, std::span<const Layer> gradients) {
  // Products of like shapes go together, and each stage needs the one before.
  std::vector<Product> from_upstream;
  std::vector<Product> from_hidden;
  std::vector<Product> of_weights;
  std::vector<Product> terms_of_x;
  std::vector<Tensor> of_hiddens(layers.size());
  std::vector<Prepared> of_upstreams;
  of_upstreams.reserve(layers.size());
  Tensor like;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    const Layer& wanted = gradients[i];
    const Tensor& g = upstream[i];
    if (!g.defined()) continue;
    like = g;
    Prepared& of_upstream = of_upstreams.emplace_back(Prepared{g.device()});
    const auto add = [&](std::vector<Product>& stage, const Tensor& result, Matrices a, Matrices b,
                         float alpha = 1) {
      if (result.defined())
        stage.push_back(product_of(float_type(g), result, std::move(a), std::move(b), alpha));
    };
    Tensor& of_hidden = of_hiddens[i];
    if (layer.down.defined()) {
      of_hidden = at::empty({g.size(0), layer.down.size(0)}, g.options());
      add(from_upstream, of_hidden, matrices(g), matrices(layer.up), layer.scale);
      from_upstream.back().prepared = &of_upstream;
      add(from_upstream, wanted.up, flipped(g), matrices(layer.hidden));
      add(from_hidden, wanted.down, flipped(of_hidden),
          matrices(layer.dropped.defined() ? layer.dropped : x));
      add(from_hidden, wanted.dropped, matrices(of_hidden), matrices(layer.down));
    }
    add(of_weights, wanted.weight, flipped(g), matrices(x));
    const Tensor to_x = layer.dropped.defined() ? Tensor() : of_hidden;
    if (!of_x.defined() || !(layer.has_weight() || to_x.defined())) continue;
    terms_of_x.push_back(through(layer, of_x, g, to_x, false));
    if (layer.has_weight()) terms_of_x.back().prepared = &of_upstream;
  }
  if (!like.defined()) return;
  for (auto* stage : {&from_upstream, &from_hidden, &of_weights}) launch_all(like, *stage);
  if (of_x.defined() && terms_of_x.empty()) of_x.zero_();
  for (size_t i = 0; i < terms_of_x.size(); ++i) {
    if (i > 0) terms_of_x[i].addend = matrices(of_x);
    launch_product(like.device(), std::move(terms_of_x[i]));
  }
}

}  // namespace gpuops::ops::product
