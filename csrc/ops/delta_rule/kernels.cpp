// Records the gated delta rule's kernels, for a box of sequences and tokens at a time. A box fits
// the watchdog and bounds backward's workspace, and the bits do not depend on its size.
#include "ops/delta_rule/op.h"
#include "ops/delta_rule/plan.h"
#include "ops/head_binder.h"

namespace gpuops::ops::delta_rule {
namespace {

using runtime::Access;
using runtime::Chunk;
using runtime::View;

constexpr int64_t kMostWorkspace = 256 * kMiB;
// For each element of the state and each token. A sweep waits more than a product does.
constexpr double kSweepFlops = 32;

// Where a sweep starts or ends: in a tensor, in scratch memory, or with neither, nowhere.
struct State {
  Tensor tensor;
  Address scratch = 0;
};

class Recorder {
 public:
  Recorder(const Problem& problem, int64_t sweeps)
      : launch_(problem.q.device()),
        bind_(launch_, true),
        problem_(problem),
        shape_{.constants = {.TYPE = float_type(problem.q),
                             .K_DIM = problem.k.size(3),
                             .V_DIM = problem.v.size(3),
                             .G_TYPE = float_type(problem.g),
                             .BETA_TYPE = float_type(problem.beta),
                             .NORMALIZES = problem.normalizes},
               .heads = problem.k.size(2),
               .v_heads = problem.v.size(2)},
        state_bytes_(round_up(problem.k.size(3) * problem.v.size(3), 4) * 4),
        token_flops_(kSweepFlops * static_cast<double>(sweeps * shape_.v_heads * state_bytes_) /
                     4) {
    choose_box();
  }

  void forward(const Results& results) {
    const State carried = new_state(count_boxes() > 1);
    for_sequences([&] {
      for (int64_t box = 0; box < count_boxes(); ++box) {
        in_box(box, results.output, [&] {
          operands_.result = bind_.in_vectors(in_box(results.output, Access::Write));
          describe();
          sweep(shader::FORWARD, box == 0 ? State{problem_.state} : carried,
                box + 1 == count_boxes() ? State{results.state} : carried);
        });
      }
    });
  }

  void backward(const Results& upstream, const Operands& gradients) {
    make_workspace();
    std::vector<State> starts{{problem_.state}};
    while (std::ssize(starts) < count_boxes()) starts.push_back(new_state(true));
    const State carried = new_state(count_boxes() > 1);
    for_sequences([&] {
      operands_.result = {};
      for (int64_t box = 0; box + 1 < count_boxes(); ++box) {
        in_box(box, {}, [&] {
          describe();
          sweep(shader::FORWARD, starts[box], starts[box + 1]);
        });
      }
      for (int64_t box = count_boxes(); box-- > 0;) {
        in_box(box, upstream.output, [&] {
          operands_.result = bind_.in_vectors(in_box(upstream.output, Access::Read));
          operands_.gradients = bind_operands(gradients, Access::Write);
          describe();
          sweep(shader::RESIDUALS, starts[box], {});
          sweep(shader::UPDATE_GRADIENTS,
                box + 1 == count_boxes() ? State{upstream.state} : carried,
                box == 0 ? State{gradients.state} : carried, runtime::Order::Independent);
          sweep(shader::READ_GRADIENTS, {}, {});
          sweep(shader::WRITE_GRADIENTS, {}, {});
          dispatch(plan_gradients(launch_.device(), shape_, shader::OF_VALUE_HEADS));
          dispatch(plan_gradients(launch_.device(), shape_, shader::OF_KEY_HEADS),
                   runtime::Order::Independent);
        });
      }
    });
  }

 private:
  void choose_box() {
    const DeviceInfo& device = launch_.device();
    const int64_t budget = std::min<int64_t>(tuned("delta_rule.workspace_bytes", kMostWorkspace),
                                             static_cast<int64_t>(device.max_allocation_bytes));
    const int64_t token_bytes = 8 * (problem_.k.size(3) + problem_.v.size(3)) + 32;
    const auto bytes_for = [&](int64_t tokens) {
      return shape_.v_heads *
             (tokens * token_bytes + 2 * ceil_div(tokens, shader::CHUNK) * state_bytes_);
    };
    const auto step_for = [&](int64_t count, int64_t tokens, int64_t multiple) {
      return launch_.step_for(count, static_cast<double>(count * tokens) * token_flops_, multiple);
    };
    const int64_t chunks = std::clamp<int64_t>(budget / bytes_for(shader::CHUNK), 1,
                                               device.tuning.short_loops ? 2 : 1024);
    const int64_t tokens = problem_.q.size(1);
    box_tokens_ = std::min({tokens, chunks * shader::CHUNK, step_for(tokens, 1, shader::CHUNK)});
    box_sequences_ = std::clamp<int64_t>(budget / bytes_for(box_tokens_), 1,
                                         step_for(problem_.q.size(0), box_tokens_, 1));
  }

  int64_t count_boxes() const { return ceil_div(problem_.q.size(1), box_tokens_); }

  State new_state(bool is_needed) {
    return {.scratch =
                is_needed ? launch_.scratch(box_sequences_ * shape_.v_heads * state_bytes_) : 0};
  }

  void make_workspace() {
    const auto rows_of = [&](int64_t rows, int64_t items) {
      const uint64_t row = round_up(items, 4) * 4;
      const uint64_t sequence = rows * shape_.v_heads * row;
      return Heads{launch_.scratch(box_sequences_ * static_cast<int64_t>(sequence)), sequence,
                   rows * row, row};
    };
    const int64_t chunks = ceil_div(box_tokens_, shader::CHUNK);
    const int64_t k_dim = problem_.k.size(3);
    const int64_t v_dim = problem_.v.size(3);
    operands_.work = {.residuals = rows_of(box_tokens_, v_dim),
                      .of_updates = rows_of(box_tokens_, v_dim),
                      .of_queries = rows_of(box_tokens_, k_dim),
                      .of_keys = rows_of(box_tokens_, k_dim),
                      .factors = rows_of(box_tokens_, 2),
                      .states = rows_of(chunks, k_dim * v_dim),
                      .of_states = rows_of(chunks, k_dim * v_dim),
                      .first_decays = rows_of(chunks, k_dim)};
  }

  void for_sequences(c10::function_ref<void()> record) {
    const int64_t batch = problem_.q.size(0);
    for (int64_t first = 0; first < batch; first += box_sequences_) {
      sequences_ = {first, std::min(box_sequences_, batch - first)};
      record();
    }
    launch_.finish();
  }

  void in_box(int64_t box, const Tensor& output, c10::function_ref<void()> record) {
    tokens_ = {box * box_tokens_, std::min(box_tokens_, problem_.q.size(1) - box * box_tokens_)};
    shape_.sequences = sequences_.count;
    shape_.tokens = tokens_.count;
    const auto bound = [&](const Tensor& tensor) {
      return tensor.defined() ? in_box(tensor, Access::Update) : View();
    };
    const auto bind_and_record = [&](Chunk /*whole*/) {
      operands_.inputs = bind_operands(problem_, Access::Read);
      record();
      bind_.copy_back();
    };
    launch_.for_chunks(
        1, {bound(problem_.q), bound(problem_.k), bound(problem_.v), bound(output)},
        bind_and_record,
        {.flops = static_cast<double>(sequences_.count * tokens_.count) * token_flops_});
  }

  // A gate is a head of one item.
  View in_box(const Tensor& tensor, Access access) const {
    View view = runtime::read(tensor, runtime::Layout::Strided)
                    .narrow(0, sequences_.first, sequences_.count)
                    .narrow(1, tokens_.first, tokens_.count);
    view.access = access;
    view.sizes.resize(4, 1);
    view.strides.resize(4, 1);
    return view;
  }

  shader::Inputs bind_operands(const Operands& tensors, Access access) {
    return {
        bind_.in_vectors(in_box(tensors.q, access)), bind_.in_vectors(in_box(tensors.k, access)),
        bind_.in_vectors(in_box(tensors.v, access)), bind_.as_it_lies(in_box(tensors.g, access)),
        bind_.as_it_lies(in_box(tensors.beta, access))};
  }

  Address bind_state(const State& state, Access access) {
    if (!state.tensor.defined()) return state.scratch;
    View view = runtime::read(state.tensor).narrow(0, sequences_.first, sequences_.count);
    view.access = access;
    return launch_.dense(view);
  }

  void describe() {
    p_ = {.problem = launch_.constants(operands_),
          .sequences = u32(sequences_.count),
          .tokens = u32(tokens_.count),
          .v_heads = u32(shape_.v_heads),
          .group = u32(shape_.v_heads / shape_.heads),
          .scale = static_cast<float>(problem_.scale)};
  }

  void sweep(uint32_t pass, const State& first, const State& last,
             runtime::Order order = runtime::Order::AfterEarlier) {
    p_.first_state = bind_state(first, Access::Read);
    p_.last_state = bind_state(last, Access::Write);
    dispatch(plan_sweep(launch_.device(), shape_, pass), order);
  }

  void dispatch(const Work& work, runtime::Order order = runtime::Order::AfterEarlier) {
    launch_.dispatch(work.kernel, p_, work.groups, order);
  }

  runtime::Launch launch_;
  HeadBinder bind_;
  const Problem& problem_;
  Shape shape_;
  int64_t state_bytes_;  // of one head
  double token_flops_;
  int64_t box_sequences_ = 0;
  int64_t box_tokens_ = 0;
  Chunk sequences_{};  // of the box at hand
  Chunk tokens_{};
  shader::Problem operands_{};
  shader::Parameters p_{};
};

}  // namespace

void launch_forward(const Problem& problem, const Results& results) {
  Recorder(problem, 1).forward(results);
}

void launch_backward(const Problem& problem, const Results& upstream, const Operands& gradients) {
  Recorder(problem, 4).backward(upstream, gradients);
}

}  // namespace gpuops::ops::delta_rule
