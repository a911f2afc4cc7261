// Arranges tensors as planes, and records general_cross_entropy.comp.
#include <ATen/TensorUtils.h>
#include <ATen/ops/empty.h>

#include "ops/loss/general_plan.h"
#include "ops/loss/op.h"
#include "ops/memory/op.h"

namespace gpuops::ops::cross_entropy {
namespace {

using general_shader::Planes;
using runtime::Access;
using runtime::Launch;
using runtime::View;
using Kernel = vulkan::Kernel<general_shader::Parameters, general_shader::Constants>;

// The logits as [outer, inner, class], with neighbours along one of the last two.
struct Arrangement {
  std::array<int64_t, 3> sizes;
  bool along_classes;

  // Of a tensor with the logits' shape, if it can be seen this way.
  std::optional<c10::DimVector> strides_of(const Tensor& tensor) const {
    auto strides = at::detail::computeStride(tensor.sizes(), tensor.strides(),
                                             c10::DimVector{sizes[0], sizes[1], sizes[2]});
    const size_t d = along_classes ? 2 : 1;
    const bool aligned =
        reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % tensor.element_size() == 0;
    return strides && aligned && ((*strides)[d] == 1 || sizes.at(d) == 1) ? strides : std::nullopt;
  }

  Tensor empty_like(const Tensor& tensor) const {
    const auto [outers, inners, classes] = sizes;
    return (along_classes ? at::empty(sizes, tensor.options())
                          : at::empty({outers, classes, inners}, tensor.options()).transpose(1, 2))
        .view(tensor.sizes());
  }
};

Arrangement arrange(const Tensor& logits) {
  const int64_t classes = logits.size(-1);
  const int64_t rows = logits.numel() / classes;
  int64_t outers = 1;
  for (const int64_t size : logits.sizes()) {
    for (const bool along_classes : {true, false}) {
      const Arrangement tried{{outers, rows / outers, classes}, along_classes};
      if ((along_classes || outers < rows) && tried.strides_of(logits)) return tried;
    }
    outers *= size;
  }
  return {{1, rows, classes}, true};
}

// A tensor with the logits' shape, or a copy of it that fits their arrangement.
class Operand {
 public:
  Operand(const Arrangement& arrangement, const Tensor& tensor, Access access) : given_(tensor) {
    if (!tensor.defined()) return;
    used_ = arrangement.strides_of(tensor) ? tensor : arrangement.empty_like(tensor);
    if (!used_.is_same(given_) && access != Access::Write) used_.copy_(readable(given_));
    view_ = access == Access::Read    ? runtime::read(used_, runtime::Layout::Strided)
            : access == Access::Write ? runtime::write(used_, runtime::Layout::Strided)
                                      : runtime::update(used_, runtime::Layout::Strided);
    view_.sizes.assign(arrangement.sizes.begin(), arrangement.sizes.end());
    view_.strides = arrangement.strides_of(used_).value_or(c10::DimVector());
    along_classes_ = arrangement.along_classes;
  }

  const View& view() const { return view_; }

  // Clears `whole` unless every quad is aligned and complete.
  Planes bind(Launch& launch, runtime::Chunk outers, runtime::Chunk inners, bool& whole) const {
    if (!given_.defined()) return {};
    View box = view_.narrow(0, outers.first, outers.count).narrow(1, inners.first, inners.count);
    if (!along_classes_) {  // so that a staged copy has the same neighbours
      std::swap(box.sizes[1], box.sizes[2]);
      std::swap(box.strides[1], box.strides[2]);
    }
    const runtime::Strided bound = launch.strided(box);
    const auto stride = [&](size_t d) -> uint64_t {
      return box.sizes[d] > 1 ? bound.strides[d] * box.item_size : 0;
    };
    const Planes planes{bound.address, stride(0), stride(1)};
    whole = whole && box.sizes[2] % 4 == 0 &&
            (planes.address | planes.outer | planes.across) % (4 * box.item_size) == 0;
    return planes;
  }

  void write_back() const {
    if (view_.writes() && !used_.is_same(given_)) given_.copy_(used_);
  }

 private:
  Tensor given_;
  Tensor used_;
  View view_;
  bool along_classes_ = true;
};

// One run of the kernel over all the rows.
class Sweep {
 public:
  Sweep(const Inputs& in, const Tensor& gradient, const Tensor& target_gradient)
      : in_(in),
        has_probabilities_(in.target.defined() && in.target.is_floating_point()),
        in_place_(gradient.is_same(in.logits)),
        arrangement_(arrange(in.logits)),
        logits_(arrangement_, in.logits, in_place_ ? Access::Update : Access::Read),
        probabilities_(arrangement_, has_probabilities_ ? in.target : Tensor(), Access::Read),
        gradient_(arrangement_, in_place_ ? Tensor() : gradient, Access::Write),
        target_gradient_(arrangement_, target_gradient, Access::Write),
        launch(in.logits.device()),
        kernel(plan_general(launch.device(),
                            {in.logits.size(-1), arrangement_.along_classes, has_probabilities_,
                             in.stats || in.options.softcap.has_value()})) {
    kernel.TYPE = float_type(in.logits);
    kernel.WEIGHT_TYPE = float_type(in.weight);
    kernel.SMOOTHED = in.options.label_smoothing > 0;
    kernel.SCALED = in.options.logit_scale != 1;
    kernel.CAPPED = in.options.softcap.has_value();
    kernel.GRADIENT = gradient.defined();
    kernel.TARGET_GRADIENT = target_gradient.defined();
    problem.weight = launch.dense(runtime::read(in.weight));
    problem.ignore_index = in.options.ignore_index;
    if (has_probabilities_) {
      kernel.TARGET_TYPE = float_type(in.target);
    } else if (in.target.defined()) {
      kernel.INDEX_BYTES = in.target.element_size();
      problem.indices = launch.dense(runtime::read(in.target));
    }
  }

  void record(const Tensor& upstream, double grad_scale) {
    problem.upstream = launch.dense(runtime::read(upstream));
    general_shader::Parameters p{
        .row = {static_cast<float>(in_.options.softcap.value_or(1)),
                static_cast<float>(in_.options.logit_scale)},
        .outer_rows = u32(arrangement_.sizes[1]),
        .classes = u32(arrangement_.sizes[2]),
        .upstream_stride = upstream.defined() && upstream.numel() > 1 ? 4U : 0U,
        .smoothing = static_cast<float>(in_.options.label_smoothing),
        .z_loss = static_cast<float>(in_.options.z_loss),
        .grad_scale = static_cast<float>(grad_scale)};
    const auto record_box = [&](const View& box, int64_t outer, int64_t inner) {
      bool whole = true;
      const auto bind = [&](const Operand& operand) {
        return operand.bind(launch, {outer, box.sizes[0]}, {inner, box.sizes[1]}, whole);
      };
      problem.logits = bind(logits_);
      problem.probabilities = bind(probabilities_);
      problem.gradient = in_place_ ? problem.logits : bind(gradient_);
      problem.target_gradient = bind(target_gradient_);
      kernel.WHOLE_QUADS = whole;
      p.problem = launch.constants(problem);
      p.first_row = u32(outer * arrangement_.sizes[1] + inner);
      p.outers = u32(box.sizes[0]);
      p.inners = u32(box.sizes[1]);
      const int64_t units = arrangement_.along_classes ? p.inners : ceil_div(p.inners, 4);
      launch.dispatch(kernel, p, ceil_div(p.outers * units, kernel.THREADS / kernel.WAYS));
    };
    launch.for_token_boxes(
        logits_.view(),
        {logits_.view(), probabilities_.view(), gradient_.view(), target_gradient_.view()},
        record_box, {.multiple = 4});
  }

  void finish() {
    launch.finish();
    for (const Operand* each : {&logits_, &gradient_, &target_gradient_}) each->write_back();
  }

 private:
  const Inputs& in_;
  bool has_probabilities_;
  bool in_place_;
  Arrangement arrangement_;
  Operand logits_;
  Operand probabilities_;
  Operand gradient_;
  Operand target_gradient_;

 public:
  // After the operands, whose copies are launches of their own.
  Launch launch;
  Kernel kernel;
  general_shader::Problem problem{};
};

}  // namespace

void launch_general_loss(const Inputs& in, std::optional<double> grad_scale, const Outputs& out,
                         const Tensor& stats) {
  const int64_t rows = out.state.size(0);
  const bool reduced = in.options.reduction != "none";
  const bool mean = in.options.reduction == "mean";
  const bool has_indices = !in.target.is_floating_point();
  const bool counts_targets = has_indices && mean && !in.normalizer.defined();
  if (in.normalizer.defined()) {
    out.denominator.copy_(in.normalizer.reshape({}));
  } else if (!counts_targets) {
    out.denominator.fill_(mean ? rows : 1);
  }

  Sweep sweep(in, grad_scale ? in.logits : Tensor(), {});
  Launch& launch = sweep.launch;
  general_shader::Problem& problem = sweep.problem;
  const Address denominator = launch.dense(runtime::update(out.denominator));
  // CPU targets have been checked already.
  if (counts_targets || (has_indices && !in.target.is_cpu()))
    prepare_targets(launch, in, problem.weight, 0, denominator);
  const Address result = launch.dense(runtime::write(out.loss));
  problem.denominator = denominator;
  problem.losses = reduced ? launch.scratch(rows * 4) : result;
  problem.state = launch.dense(runtime::write(out.state));
  problem.stats = launch.dense(runtime::write(stats));
  sweep.kernel.LOSS = true;
  sweep.kernel.ARGMAX = in.stats;
  sweep.kernel.HAS_STATE = out.state.numel() > 0;
  sweep.record({}, grad_scale.value_or(1));
  if (reduced) sum(launch, problem.losses, rows, result, denominator);
  sweep.finish();
}

void launch_general_gradients(const Tensor& upstream, const Inputs& in, const Outputs& saved,
                              const Tensor& gradient, const Tensor& target_gradient) {
  Sweep sweep(in, gradient, target_gradient);
  sweep.problem.state = sweep.launch.dense(runtime::read(saved.state));
  sweep.problem.denominator = sweep.launch.dense(runtime::read(saved.denominator));
  sweep.kernel.HAS_STATE = saved.state.numel() > 0;
  sweep.record(upstream, 1);
  sweep.finish();
}

void launch_general_rescale(const Tensor& upstream, const Tensor& stored, double grad_scale) {
  const Inputs in{.logits = stored, .options = {.logit_scale = 1}};
  Sweep sweep(in, stored, {});
  sweep.kernel.RESCALE = true;
  sweep.record(upstream, grad_scale);
  sweep.finish();
}

}  // namespace gpuops::ops::cross_entropy
