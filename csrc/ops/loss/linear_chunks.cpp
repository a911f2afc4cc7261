// Goes through the rows a chunk at a time: logits, then the loss with dLogits written over them,
// then the products that turn dLogits into the gradients. The logits stay on the GPU throughout.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "bridge/interrupt.h"
#include "ops/loss/linear_op.h"
#include "ops/matmul/op.h"
#include "ops/memory/op.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

using cross_entropy::Inputs;

// Every chunk rereads the head and its gradient, and on CUDA costs a round trip: larger is quicker.
int64_t rows_per_chunk(const Problem& problem, int64_t rows) {
  const int64_t budget = tuned("logits_bytes", problem.input.is_cuda() ? kGiB : 256 * kMiB);
  const int64_t widest = std::max({problem.loss.slice.widest, problem.head.size(1), int64_t{64}});
  const int64_t allowed = std::min(rows, matmul::most_rows(problem.input.device(), widest));
  if (problem.chunk_rows) return std::min(*problem.chunk_rows, allowed);
  const int64_t most =
      std::clamp<int64_t>(budget / (widest * problem.input.element_size()), 1, allowed);
  const int64_t even = ceil_div(rows, ceil_div(rows, most));
  return std::min(round_up(even, 128), most);
}

Tensor part(const Tensor& tensor, bridge::Chunk chunk) {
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

  Tensor take(const Tensor& all, bridge::Chunk chunk) const {
    return are_all() ? part(all, chunk) : all.index_select(0, part(indices_, chunk));
  }

  // Calls `write` with somewhere to put the chunk's rows of `all`.
  template <class Write>
  void put(const Tensor& all, bridge::Chunk chunk, const Write& write) const {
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
Tensor float16_divisor(const Inputs& in) {
  Tensor heaviest = in.weight.defined() && in.weight.numel() > 0
                        ? in.weight.abs().max().to(at::kFloat)
                        : at::ones({}, in.target.options().dtype(at::kFloat));
  if (in.weight.defined()) in.options.group.all_reduce(heaviest);
  const double slope = std::abs(in.options.logit_scale) * (1 + 256 * in.options.z_loss);
  return (heaviest * (slope / 4096)).clamp_min(1e-30);
}

// The loss's inputs as flat tensors that torch reads quickly.
Inputs flattened(Inputs in) {
  in.target = readable(in.target).reshape(-1).to(at::kLong);
  in.weight = readable(in.weight);
  in.normalizer = readable(in.normalizer);
  return in;
}

// The per-row results, over all rows.
struct Rows {
  Tensor losses;
  Tensor stats;
  Tensor input_gradient;
};

// Some classes of the head: all, unless it is too large for one allocation.
struct HeadPiece {
  bridge::Chunk classes;
  Tensor weight;
  Tensor bias;
  std::optional<matmul::ProductSum> gradient;

  Tensor columns_of(const Tensor& matrix) const {
    return matrix.narrow(1, classes.first, classes.count);
  }
};

class ChunkRunner {
 public:
  ChunkRunner(const Problem& problem, const Inputs& loss, Wanted wanted, const Tensor& upstream,
              const ActiveRows& active, const Results& results)
      : loss_(loss),
        wanted_(wanted),
        active_(active),
        step_(rows_per_chunk(problem, active.count())),
        input_(readable(problem.input).reshape({loss.target.numel(), problem.head.size(1)})),
        logits_(matmul::workspace(step_, problem.head.size(0), problem.head.options())) {
    if (upstream.defined()) upstream_ = upstream.reshape(-1);
    const int64_t chunks = ceil_div(active.count(), step_);
    const Tensor& head = problem.head;
    for (const bridge::Chunk classes : matmul::pieces(head.device(), head.size(0), head.size(1))) {
      HeadPiece piece{classes, matmul::ready(part(head, classes))};
      if (problem.bias.defined()) piece.bias = readable(part(problem.bias, classes)).unsqueeze(0);
      if (wanted[1]) piece.gradient.emplace(part(results.gradients[1], classes), chunks);
      head_.push_back(std::move(piece));
    }
    if (wanted[2]) bias_sum_.emplace(results.gradients[2].unsqueeze(0), chunks);
  }

  void run(const Rows& rows) {
    for (int64_t first = 0; first < active_.count(); first += step_) {
      if (first > 0) bridge::check_interrupt();
      run_chunk({.first = first, .count = std::min(step_, active_.count() - first)}, rows);
    }
  }

 private:
  void run_chunk(bridge::Chunk chunk, const Rows& rows) {
    Inputs in = loss_;
    in.logits = logits_.narrow(0, 0, chunk.count);
    in.target = active_.take(loss_.target, chunk);
    Tensor x = active_.take(input_, chunk);
    // An ignored row may hold NaN, which a dLogits of 0 would not keep out of the head's gradient.
    if (!x.is_cpu() && wanted_[1])
      x = x.masked_fill((in.target == in.options.ignore_index).unsqueeze(1), 0);
    x = matmul::ready(x);

    for (const HeadPiece& piece : head_) {
      matmul::product(piece.columns_of(in.logits), x, piece.weight.t(), piece.bias);
    }
    compute_loss(in, chunk, rows);
    if (wanted_[0]) {
      active_.put(rows.input_gradient, chunk, [&](const Tensor& gradient) {
        matmul::ProductSum sum(gradient, std::ssize(head_));
        for (const HeadPiece& piece : head_) sum.add(piece.columns_of(in.logits), piece.weight);
      });
    }
    for (HeadPiece& piece : head_) {
      if (piece.gradient) piece.gradient->add(piece.columns_of(in.logits).t(), x);
    }
    if (bias_sum_) bias_sum_->add(at::ones({1, chunk.count}, x.options()), in.logits);
  }

  // Leaves dLogits in the logits if any gradient is wanted.
  void compute_loss(const Inputs& in, bridge::Chunk chunk, const Rows& rows) const {
    const bool differentiated = wanted_[0] || wanted_[1] || wanted_[2];
    std::optional<cross_entropy::SinglePass> single_pass;
    if (differentiated && !upstream_.defined()) single_pass = cross_entropy::SinglePass{1};
    const Tensor state = at::empty({chunk.count, cross_entropy::kStateWords}, rows.stats.options());
    const Tensor stats = in.stats ? at::empty({chunk.count, 2}, rows.stats.options()) : Tensor();
    active_.put(rows.losses, chunk, [&](const Tensor& losses) {
      cross_entropy::launch_loss(in, single_pass, losses, state, stats);
    });
    if (in.stats) active_.put(rows.stats, chunk, [&](const Tensor& to) { to.copy_(stats); });
    if (differentiated && upstream_.defined()) {
      cross_entropy::launch_gradient(active_.take(upstream_, chunk), in.logits, state, in.weight,
                                     in.options.transform(), {});
    }
  }

  const Inputs& loss_;
  Wanted wanted_;
  const ActiveRows& active_;
  int64_t step_;
  Tensor input_;
  std::vector<HeadPiece> head_;
  Tensor logits_;
  Tensor upstream_;
  std::optional<matmul::ProductSum> bias_sum_;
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
  in.normalizer = defers_scale(problem, upstream) ? float16_divisor(in) : denominator;
  results.factor.fill_(1);
  if (defers_scale(problem, upstream)) {
    results.factor.copy_(at::where(valid.any(), in.normalizer / denominator, 0.0F));
  }

  Rows rows{.losses = at::zeros({count}, results.loss.options()),
            .stats = at::zeros({in.stats ? count : 0, 2}, in.target.options().dtype(at::kInt))};
  if (in.stats) rows.stats.select(1, 1).fill_(-1);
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
