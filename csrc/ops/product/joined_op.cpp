// The op round joined.h, with its checks and its derivative. Only `hf.optimize` calls it.
//
// `tensors` has each layer's in turn. For each, `counts` has three numbers: how many of them make
// its weight, its addend, and its adapter (down, up, and perhaps an input of its own). A float
// weight has the format "". Weights and adapters are rounded to x's dtype, as under autocast, and
// their gradients go from float32 sums straight to their own.
#include <ATen/ops/empty.h>

#include "ops/autograd.h"
#include "ops/product/joined.h"
#include "ops/registration.h"

namespace gpuops::ops::product {
namespace {

constexpr const char* kOp = "_joined_linear";

struct Listing {
  std::vector<std::string> formats;
  std::vector<int64_t> counts;
  std::vector<double> scales;
};

// Calls `visit(layer, member, index)` for each tensor of the list but a packed weight's, and
// `visit_packed(layer, first, count)` for those.
template <class Visit, class VisitPacked>
void walk(const Listing& listing, const Visit& visit, const VisitPacked& visit_packed) {
  size_t next = 0;
  for (size_t i = 0; i < listing.formats.size(); ++i) {
    const auto counts = std::span(listing.counts).subspan(3 * i, 3);
    if (!listing.formats[i].empty()) {
      visit_packed(i, std::exchange(next, next + counts[0]), counts[0]);
    } else if (counts[0] > 0) {
      visit(i, &Layer::weight, next++);
    }
    if (counts[1] > 0) visit(i, &Layer::addend, next++);
    constexpr std::array kAdapter{&Layer::down, &Layer::up, &Layer::dropped};
    for (int64_t j = 0; j < counts[2]; ++j) visit(i, kAdapter.at(j), next++);
  }
}

std::vector<Layer> layers_of(const Checker& check, const Listing& listing, int64_t columns,
                             const std::vector<Tensor>& tensors) {
  std::vector<Layer> layers(listing.formats.size());
  walk(
      listing,
      [&](size_t i, Tensor Layer::* member, size_t index) {
        layers[i].*member = tensors.at(index);
      },
      [&](size_t i, size_t first, size_t count) {
        const auto fields = at::TensorList(tensors).slice(first, count);
        layers[i].packed = Format::named(listing.formats[i]).describe(check, fields, columns);
      });
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].scale = static_cast<float>(listing.scales[i]);
  return layers;
}

// Checks a layer, and brings its tensors into the form that `project` takes.
void make_ready(const Checker& check, const Tensor& x, Layer& layer) {
  const auto ready = [&](const char* name, Tensor& tensor, c10::SymIntArrayRef shape) {
    if (!tensor.defined()) return;
    check.floating(name, tensor);
    check.shape(name, tensor, shape);
    const bool is_wide_bias = shape.size() == 1 && tensor.scalar_type() == at::kFloat;
    tensor = materialized(tensor);
    if (tensor.dtype() != x.dtype() && !is_wide_bias) tensor = tensor.to(x.scalar_type());
    if (tensor.dim() > 2) tensor = as_rows(tensor);
  };
  TORCH_CHECK(
      layer.down.defined() == layer.up.defined() && (layer.has_weight() || layer.up.defined()), kOp,
      ": expected a layer to have a weight or both matrices of an adapter");
  const int64_t outputs = layer.outputs();
  const int64_t rank = layer.down.defined() ? layer.down.size(0) : 0;
  ready("weight", layer.weight, {outputs, x.size(-1)});
  ready("down", layer.down, {rank, x.size(-1)});
  ready("up", layer.up, {outputs, rank});
  ready("dropped", layer.dropped, x.sym_sizes());
  const bool is_bias = layer.addend.defined() && layer.addend.dim() == 1;
  ready("addend", layer.addend, is_bias ? c10::SymDimVector{outputs} : with_last_size(x, outputs));
}

struct Call {
  Listing listing;
  uint32_t epilogue = shader::ADDED;
  bool may_quantize_x = false;
};

// `layers` gets what backward needs of each.
std::vector<Tensor> compute(const Tensor& x, at::TensorList tensors, const Call& call,
                            std::vector<Layer>& layers) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  const auto& [formats, counts, scales] = call.listing;
  TORCH_CHECK(x.is_privateuseone() && x.dim() >= 2 && x.numel() > 0, kOp,
              ": expected x to be a vulkan tensor of [..., M, K] with elements, got ", x.sizes());
  TORCH_CHECK(counts.size() == 3 * formats.size() && scales.size() == formats.size(), kOp,
              ": expected three counts and a scale for each format");
  layers = layers_of(check, call.listing, x.size(-1), tensors.vec());
  for (Layer& layer : layers) make_ready(check, x, layer);
  TORCH_CHECK(
      call.epilogue == shader::ADDED || (layers.size() == 2 && !layers[1].addend.defined() &&
                                         layers[0].outputs() == layers[1].outputs()),
      kOp, ": expected a gate to go with one layer of its size that has no addend");
  auto results = project(as_rows(materialized(x)), layers, call.epilogue, call.may_quantize_x);
  for (Tensor& result : results) result = result.view_symint(with_last_size(x, result.size(1)));
  return results;
}

struct Joined : torch::autograd::Function<Joined> {
  static variable_list forward(AutogradContext* context, const Tensor& x, at::TensorList tensors,
                               const Call& call) {
    std::vector<Layer> layers;
    variable_list results = compute(x, tensors, call, layers);
    // The list, but with what was made ready in place of what needed it. Then x and the hiddens.
    variable_list saved = tensors.vec();
    std::vector<int64_t> dtypes(tensors.size());
    bool needs_x = false;
    const auto save = [&](size_t i, Tensor Layer::* member, size_t index) {
      const Layer& layer = layers[i];
      const Tensor& given = tensors[index];
      dtypes[index] = static_cast<int64_t>(given.scalar_type());
      needs_x |= given.requires_grad() &&
                 (member == &Layer::weight || (member == &Layer::down && !layer.dropped.defined()));
      if (member == &Layer::addend) {
        saved[index] = Tensor();
      } else if (given.dtype() != x.dtype() || given.is_neg()) {
        saved[index] = layer.*member;
      }
    };
    walk(call.listing, save, [](size_t, size_t, size_t) {});
    saved.push_back(needs_x ? x : Tensor());
    for (const Layer& layer : layers) saved.push_back(layer.hidden);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    context->saved_data["call"] = c10::ivalue::Tuple::create(
        {call.listing.formats, call.listing.counts, call.listing.scales, dtypes, x.sizes()});
    return results;
  }

  static Tensor rows_if_any(const Tensor& tensor) {
    return tensor.defined() ? as_rows(tensor) : tensor;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const c10::ArrayRef<c10::IValue> call =
        context->saved_data["call"].toTupleRef().elements().asArrayRef();
    const Listing listing{call[0].to<std::vector<std::string>>(), call[1].toIntVector(),
                          call[2].toDoubleVector()};
    const std::vector<int64_t> dtypes = call[3].toIntVector();
    const std::vector<int64_t> sizes = call[4].toIntVector();
    variable_list results(dtypes.size() + 2);
    const auto first = std::ranges::find_if(grads, &Tensor::defined);
    if (first == grads.end()) return results;
    const variable_list saved = context->get_saved_variables();
    without_grad([&] {
      const at::AutoDispatchBelowADInplaceOrView below;
      const Checker check(kOp, "upstream", *first);
      std::vector<Layer> layers = layers_of(check, listing, sizes.back(), saved);
      variable_list upstream(grads.size());
      for (size_t i = 0; i < layers.size(); ++i) {
        if (grads[i].defined()) upstream[i] = as_rows(materialized(grads[i]));
        layers[i].dropped = rows_if_any(layers[i].dropped);
        layers[i].hidden = saved[dtypes.size() + 1 + i];
      }
      std::vector<Layer> wanted(layers.size());
      const auto want = [&](size_t i, Tensor Layer::* member, size_t index) {
        if (!grads[i].defined() || !context->needs_input_grad(index + 1)) return;
        Tensor& result = results[index + 1];
        if (member == &Layer::addend) {
          result = grads[i];  // autograd sums it to a bias's shape
          return;
        }
        const bool is_wide = dtypes[index] == static_cast<int64_t>(at::kFloat);
        result =
            at::empty(member == &Layer::dropped ? at::IntArrayRef(sizes) : saved[index].sizes(),
                      first->options().dtype(is_wide ? at::kFloat : first->scalar_type()));
        wanted[i].*member = as_rows(result);
      };
      walk(listing, want, [](size_t, size_t, size_t) {});
      if (context->needs_input_grad(0)) results[0] = at::empty(sizes, first->options());
      project_backward(rows_if_any(materialized(saved[dtypes.size()])), layers, upstream,
                       rows_if_any(results[0]), wanted);
    });
    for (Tensor& result : results) {
      if (result.defined()) result = without_second_derivative(result, *first);
    }
    return results;
  }
};

std::vector<Tensor> joined_linear(const Tensor& x, at::TensorList tensors,
                                  std::vector<std::string> formats, std::vector<int64_t> counts,
                                  std::vector<double> scales, std::optional<std::string_view> gate,
                                  bool may_quantize_x) {
  const Call call{{std::move(formats), std::move(counts), std::move(scales)},
                  !gate             ? shader::ADDED
                  : *gate == "silu" ? shader::SILU_GATE
                                    : shader::GELU_GATE,
                  may_quantize_x};
  const auto has_gradient = [](const Tensor& tensor) { return needs_grad(kOp, tensor); };
  if (has_gradient(x) || std::ranges::any_of(tensors, has_gradient)) {
    TORCH_CHECK(!gate && !may_quantize_x, kOp, ": a gate and a quantized x have no derivative");
    return Joined::apply(x, tensors, call);
  }
  std::vector<Layer> layers;
  return compute(x, tensors, call, layers);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_joined_linear(Tensor x, Tensor[] tensors, str[] formats, int[] counts, float[] scales, "
      "str? gate=None, bool may_quantize_x=False) -> Tensor[]",
      &joined_linear);
}

}  // namespace gpuops::ops::product
