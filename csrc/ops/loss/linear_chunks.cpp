// Goes through the rows a chunk at a time: logits, then the loss with dLogits written over them,
// then the products that turn dLogits into the gradients. The logits stay on the GPU throughout.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/loss/linear_op.h"
#include "ops/memory/op.h"
#include "ops/product/op.h"
#include "runtime/interrupt.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

using cross_entropy::Inputs;

// Every chunk rereads the head and its gradient, and on CUDA costs a round trip: larger is quicker.
int64_t rows_per_chunk(const Problem& problem, int64_t rows) {
  const int64_t budget = tuned("logits_bytes", problem.input.is_cuda() ? kGiB : 256 * kMiB);
  int64_t widest = std::max({problem.loss.slice.widest, problem.head.size(1), int64_t{64}});
  int64_t class_bytes = problem.input.element_size();
  if (const Tensor& teacher = problem.teacher.head; teacher.defined()) {
    widest = std::max(widest, teacher.size(1));
    class_bytes += teacher.element_size();
  }
  const int64_t allowed = std::min(rows, product::most_rows(problem.input.device(), widest));
  if (problem.chunk_rows) return std::min(*problem.chunk_rows, allowed);
  const int64_t most = std::clamp<int64_t>(budget / (widest * class_bytes), 1, allowed);
  const int64_t even = ceil_div(rows, ceil_div(rows, most));
  return std::min(round_up(even, 128), most);
}

Tensor part(const Tensor& tensor, runtime::Chunk chunk) {
  return tensor.narrow(0, chunk.first, chunk.count);
}

// The rows that need computing. Finding them on a GPU would take a wait, so there all count.
class ActiveRows {
 public:
  explicit ActiveRows(const Tensor& valid) : count_(valid.numel()) {
    if (valid.is_cpu() && !valid.all().item<bool>()) {
      indices_ = valid.nonzero().view(-1);
      count_ = indices_.numel();
    }
  }

  int64_t count() const { return count_; }
  bool are_all() const { return !indices_.defined(); }

  Tensor take(const Tensor& all, runtime::Chunk chunk) const {
    return are_all() ? part(all, chunk) : all.index_select(0, part(indices_, chunk));
  }

  // Calls `write` with somewhere to put the chunk's rows of `all`.
  template <class Write>
  void put(const Tensor& all, runtime::Chunk chunk, const Write& write) const {
    const Tensor rows = take(all, chunk);
    write(rows);
    if (!are_all()) all.index_copy_(0, part(indices_, chunk), rows);
  }

 private:
  int64_t count_;
  Tensor indices_;
};

// What the summed loss is divided by.
Tensor denominator_of(const Inputs& in, const Tensor& valid) {
  if (in.normalizer.defined()) return in.normalizer.reshape({});
  if (in.options.reduction != "mean") return at::ones({}, valid.options().dtype(at::kFloat));
  if (!in.weight.defined() || in.weight.numel() == 0) return valid.sum().to(at::kFloat);
  const Tensor own = in.target - in.slice.first;
  const Tensor clamped = own.clamp(0, in.weight.numel() - 1);
  const Tensor weights = in.weight.index_select(0, clamped).to(at::kFloat);
  Tensor total = at::where(valid & (own == clamped), weights, 0.0F).sum();
  in.options.group.all_reduce(total);
  return total;
}

// The divisor that puts dLogits a sixteenth below float16's limit, whatever the number of rows.
Tensor float16_divisor(const Inputs& in, Criterion criterion) {
  Tensor heaviest = in.weight.defined() && in.weight.numel() > 0
                        ? in.weight.abs().max().to(at::kFloat)
                        : at::ones({}, in.target.options().dtype(at::kFloat));
  if (in.weight.defined()) in.options.group.all_reduce(heaviest);
  const double slope = std::abs(in.options.logit_scale) * (1 + 256 * in.options.z_loss);
  // A divergence's slope grows with the gap between the two models' logits.
  const double peak = criterion == Criterion::Distillation ? 256 : 4096;
  return (heaviest * (slope / peak)).clamp_min(1e-30);
}

// The loss's inputs as flat tensors that torch reads quickly.
Inputs flattened(Inputs in) {
  in.target = readable(in.target).reshape(-1).to(at::kLong);
  in.weight = readable(in.weight);
  in.normalizer = readable(in.normalizer);
  return in;
}

// A tensor with the shape of an unreduced loss.
Tensor by_row(const Tensor& tensor, Criterion criterion) {
  return criterion == Criterion::LogProbs ? tensor.reshape({-1, 2}) : tensor.reshape(-1);
}

// The per-row results, over all rows.
struct Rows {
  Tensor losses;
  Tensor stats;
  Tensor input_gradient;
};

// Some classes of the head: all, unless it is too large for one allocation.
struct HeadPiece {
  runtime::Chunk classes;
  product::RightOperand weight;
  product::RightOperand transposed;
  Tensor bias;
  std::optional<product::ProductSum> gradient;

  Tensor columns_of(const Tensor& matrix) const {
    return matrix.narrow(1, classes.first, classes.count);
  }
};

// A head with its input, and the memory for a chunk of its logits.
struct Projection {
  Projection(const Tensor& rows, const Tensor& head, const Tensor& bias, int64_t count,
             int64_t step, const std::optional<product::Packed>& packed = std::nullopt)
      : input(readable(rows).reshape({count, head.size(1)})),
        logits(product::workspace(step, head.size(0), head.options())) {
    for (const runtime::Chunk classes :
         product::pieces(head.device(), head.size(0), head.size(1), INT64_MAX,
                         packed ? packed->packing.band : 1)) {
      const Tensor own_bias = bias.defined() ? readable(part(bias, classes)).unsqueeze(0) : bias;
      if (packed) {
        const product::Packed own = packed->part(classes);
        pieces.push_back({classes, product::PackedOperand{own, false},
                          product::PackedOperand{own, true}, own_bias});
      } else {
        const Tensor own = product::ready(part(head, classes));
        pieces.push_back({classes, own, own.t(), own_bias});
      }
    }
  }

  Tensor logits_of(const Tensor& x) const {
    Tensor result = logits.narrow(0, 0, x.size(0));
    for (const HeadPiece& piece : pieces)
      product::multiply(piece.columns_of(result), x, piece.transposed, piece.bias);
    return result;
  }

  Tensor input;
  Tensor logits;
  std::vector<HeadPiece> pieces;
};

class ChunkRunner {
 public:
  ChunkRunner(const Problem& problem, const Inputs& loss, Wanted wanted, const Tensor& upstream,
              const ActiveRows& active, const Results& results)
      : problem_(problem),
        loss_(loss),
        wanted_(wanted),
        active_(active),
        step_(rows_per_chunk(problem, active.count())),
        head_(problem.input, problem.head, problem.bias, loss.target.numel(), step_,
              packed_head_of(problem)) {
    if (upstream.defined()) upstream_ = by_row(upstream, problem.criterion);
    const int64_t chunks = ceil_div(active.count(), step_);
    for (HeadPiece& piece : head_.pieces) {
      if (wanted[1]) piece.gradient.emplace(part(results.gradients[1], piece.classes), chunks);
    }
    if (wanted[2]) bias_sum_.emplace(results.gradients[2].unsqueeze(0), chunks);
    if (const Teacher& teacher = problem.teacher; teacher.head.defined())
      teacher_.emplace(teacher.input, teacher.head, Tensor(), loss.target.numel(), step_);
  }

  void run(const Rows& rows) {
    for (int64_t first = 0; first < active_.count(); first += step_) {
      if (first > 0) runtime::check_interrupt();
      run_chunk({.first = first, .count = std::min(step_, active_.count() - first)}, rows);
    }
  }

 private:
  void run_chunk(runtime::Chunk chunk, const Rows& rows) {
    Inputs in = loss_;
    in.target = active_.take(loss_.target, chunk);
    Tensor x = active_.take(head_.input, chunk);
    // An ignored row may hold NaN, which a dLogits of 0 would not keep out of the head's gradient.
    if (!x.is_cpu() && wanted_[1])
      x = x.masked_fill((in.target == in.options.ignore_index).unsqueeze(1), 0);
    x = product::ready(x);

    in.logits = head_.logits_of(x);
    const Tensor upstream = upstream_.defined() ? active_.take(upstream_, chunk) : upstream_;
    if (teacher_) {
      distill(*teacher_, in, upstream, chunk, rows);
    } else if (problem_.criterion == Criterion::LogProbs) {
      score(in, upstream, chunk, rows);
    } else {
      compute_loss(in, upstream, chunk, rows);
    }
    if (wanted_[0]) {
      active_.put(rows.input_gradient, chunk, [&](const Tensor& gradient) {
        product::ProductSum sum(gradient, std::ssize(head_.pieces));
        for (const HeadPiece& piece : head_.pieces)
          sum.add(piece.columns_of(in.logits), piece.weight);
      });
    }
    for (HeadPiece& piece : head_.pieces) {
      if (piece.gradient) piece.gradient->add(piece.columns_of(in.logits).t(), x);
    }
    if (bias_sum_) bias_sum_->add(at::ones({1, chunk.count}, x.options()), in.logits);
  }

  // These three leave dLogits in the logits if any gradient is wanted.
  void score(const Inputs& in, const Tensor& upstream, runtime::Chunk chunk,
             const Rows& rows) const {
    active_.put(rows.losses, chunk, [&](const Tensor& scores) {
      active_.put(rows.stats, chunk,
                  [&](const Tensor& stats) { launch_token_scores(in, upstream, scores, stats); });
    });
  }

  void distill(const Projection& teacher, const Inputs& in, Tensor upstream, runtime::Chunk chunk,
               const Rows& rows) const {
    const Tensor logits = teacher.logits_of(product::ready(active_.take(teacher.input, chunk)));
    if (wanted_ != Wanted{} && !upstream.defined()) upstream = in.normalizer.reciprocal();
    active_.put(rows.losses, chunk, [&](const Tensor& losses) {
      launch_distillation(in, logits, problem_.teacher.beta, upstream, losses);
    });
  }

  void compute_loss(const Inputs& in, const Tensor& upstream, runtime::Chunk chunk,
                    const Rows& rows) const {
    const bool differentiated = wanted_ != Wanted{};
    std::optional<cross_entropy::SinglePass> single_pass;
    if (differentiated && !upstream.defined()) single_pass = cross_entropy::SinglePass{1};
    const Tensor state = at::empty({chunk.count, cross_entropy::kStateWords}, rows.stats.options());
    const Tensor stats = in.stats ? at::empty({chunk.count, 2}, rows.stats.options()) : Tensor();
    active_.put(rows.losses, chunk, [&](const Tensor& losses) {
      cross_entropy::launch_loss(in, single_pass, losses, state, stats);
    });
    if (in.stats) active_.put(rows.stats, chunk, [&](const Tensor& to) { to.copy_(stats); });
    if (differentiated && upstream.defined()) {
      cross_entropy::launch_gradient(upstream, in.logits, state, in.weight, in.options.transform(),
                                     {});
    }
  }

  const Problem& problem_;
  const Inputs& loss_;
  Wanted wanted_;
  const ActiveRows& active_;
  int64_t step_;
  Projection head_;
  std::optional<Projection> teacher_;
  Tensor upstream_;
  std::optional<product::ProductSum> bias_sum_;
};

}  // namespace

void run_chunks(const Problem& problem, Wanted wanted, const Tensor& upstream,
                const Results& results) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Inputs in = flattened(problem.loss);
  const int64_t count = in.target.numel();
  const Tensor valid = in.target != in.options.ignore_index;
  const ActiveRows active(valid);
  const Tensor denominator = denominator_of(in, valid);

  // The kernel divides dLogits by the normalizer, and leaves each row's own loss.
  const bool reduced = std::exchange(in.options.reduction, "none") != "none";
  in.normalizer =
      defers_scale(problem, upstream) ? float16_divisor(in, problem.criterion) : denominator;
  results.factor.fill_(1);
  if (defers_scale(problem, upstream)) {
    results.factor.copy_(at::where(valid.any(), in.normalizer / denominator, 0.0F));
  }

  const int64_t width = problem.criterion == Criterion::LogProbs ? 2 : 1;
  Rows rows{
      .losses = by_row(at::zeros({count, width}, results.loss.options()), problem.criterion),
      .stats = at::zeros({in.stats ? count : 0, width + 1}, in.target.options().dtype(at::kInt))};
  if (in.stats) rows.stats.select(1, width).fill_(-1);
  if (wanted[0]) {
    rows.input_gradient = results.gradients[0].view({count, problem.head.size(1)});
    if (in.options.group.exists()) rows.input_gradient = rows.input_gradient.to(at::kFloat);
    if (!active.are_all()) rows.input_gradient.zero_();
  }
  if (active.count() > 0) {
    ChunkRunner(problem, in, wanted, upstream, active, results).run(rows);
  } else {
    for (const Tensor& gradient : results.gradients) gradient.zero_();
  }

  if (wanted[0] && in.options.group.exists()) {
    in.options.group.all_reduce(rows.input_gradient);
    results.gradients[0].copy_(rows.input_gradient.view_as(results.gradients[0]));
  }
  results.loss.copy_(reduced ? rows.losses.sum() / denominator : rows.losses.view_as(results.loss));
  if (in.stats) cross_entropy::unpack_stats(rows.stats, results.lse, results.prediction);
}

}  // namespace gpuops::ops::linear_cross_entropy
