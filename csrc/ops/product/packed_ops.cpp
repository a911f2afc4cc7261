// What int8_linear and int4_linear share: the gradient through a packed weight that gets none.
#pragma once

#include <ATen/ops/empty.h>

#include "interop/resident.h"
#include "ops/autograd.h"
#include "ops/memory/op.h"
#include "ops/product/op.h"

namespace gpuops::ops {

inline c10::SymDimVector with_last_size(const Tensor& like, c10::SymInt last) {
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = std::move(last);
  return sizes;
}

// All but the last dimension as rows.
inline Tensor as_matrix(const Tensor& tensor) {
  const int64_t rows = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
  return (tensor.is_contiguous() ? tensor : readable(tensor)).reshape({rows, tensor.size(-1)});
}

// Fills a floating matrix with some rows of a packed weight.
using Dequantize = c10::function_ref<void(runtime::Chunk rows, const Tensor& floats)>;

// Covers a weight's rows with pieces whose floating copies are small beside a model.
inline std::vector<runtime::Chunk> weight_pieces(const Tensor& like, int64_t rows,
                                                 int64_t columns) {
  const int64_t row_bytes = std::max<int64_t>(columns, 1) * like.element_size();
  return product::pieces(like.device(), rows, columns,
                         tuned("dequantized_bytes", 256 * kMiB) / row_bytes);
}

// Covers the rows of a product's input and result with pieces that each fit one allocation.
inline std::vector<runtime::Chunk> row_pieces(const Tensor& input, const Tensor& result) {
  return product::pieces(input.device(), input.size(0), std::max(input.size(1), result.size(1)));
}

inline Tensor dequantized(Dequantize dequantize, runtime::Chunk rows, int64_t columns,
                          const Tensor& like) {
  Tensor floats = interop::empty_for_kernels({rows.count, columns}, like.options());
  dequantize(rows, floats);
  return floats;
}

// upstream @ the dequantized weight.
template <bool kMeta>
Tensor gradient_through(const Tensor& upstream, const c10::SymInt& columns, Dequantize dequantize) {
  Tensor gradient = at::empty_symint(with_last_size(upstream, columns), upstream.options());
  if (kMeta || gradient.numel() == 0) return gradient;
  if (upstream.numel() == 0) return gradient.zero_();
  const int64_t width = gradient.size(-1);
  const Tensor rows = as_matrix(upstream);
  const Tensor results = gradient.view({-1, width});
  const auto pieces = weight_pieces(upstream, rows.size(1), width);
  for (const auto [first, count] : row_pieces(rows, results)) {
    product::ProductSum sum(results.narrow(0, first, count), std::ssize(pieces));
    for (const runtime::Chunk piece : pieces) {
      sum.add(rows.narrow(0, first, count).narrow(1, piece.first, piece.count),
              dequantized(dequantize, piece, width, upstream));
    }
  }
  return gradient;
}

// Ties a result to x and the bias. `Node` derives from it, and has the op's name as `kName` and
// `static Tensor input_gradient(upstream, weight, columns)`.
template <class Node>
struct FrozenLinear : torch::autograd::Function<Node> {
  // Not a bare list, whose tensors autograd would take for inputs.
  struct Weight {
    variable_list fields;
  };

  // `weight` makes the tensors that `input_gradient` takes.
  template <class MakeWeight, class Compute>
  static Tensor differentiable(const OptionalTensor& x, const OptionalTensor& bias,
                               const MakeWeight& weight, const Compute& compute) {
    const auto below_autograd = [&] {
      const at::AutoDispatchBelowADInplaceOrView below;
      return compute();
    };
    const bool to_x = x && needs_grad(Node::kName, *x);
    const bool to_bias = bias && needs_grad(Node::kName, *bias);
    return to_x || to_bias
               ? Node::apply(x, bias, Weight{weight()}, std::function<Tensor()>(below_autograd))
               : below_autograd();
  }

  static Tensor forward(AutogradContext* context, const OptionalTensor& x,
                        const OptionalTensor& bias, const Weight& weight,
                        const std::function<Tensor()>& compute) {
    const bool to_x = x && x->requires_grad();
    if (to_x) {
      context->save_for_backward(weight.fields);
      context->saved_data["columns"] = x->sym_size(-1);
    }
    context->saved_data["to_x"] = to_x;
    context->saved_data["to_bias"] = bias && bias->requires_grad();
    return compute();
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const Tensor& upstream = grads[0];
    variable_list gradients(4);
    if (context->saved_data["to_x"].toBool()) {
      gradients[0] = without_second_derivative(
          Node::input_gradient(upstream.detach(), context->get_saved_variables(),
                               context->saved_data["columns"].toSymInt()),
          upstream);
    }
    if (context->saved_data["to_bias"].toBool()) {
      // Autograd sums it to the bias's shape.
      gradients[1] = (is_traced(upstream) ? upstream : readable(upstream)).to(at::kFloat);
    }
    return gradients;
  }

 private:
  FrozenLinear() = default;
  friend Node;
};

}  // namespace gpuops::ops
