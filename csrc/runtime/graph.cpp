#include "runtime/graph.h"

#include <ATen/record_function.h>

#include <cstring>

#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/interrupt.h"

namespace gpuops::runtime {
namespace {

thread_local Graph* captured_here = nullptr;

}  // namespace

Graph::Graph(c10::Device device, bool watches_host)
    : context_(context_for(device)), arena_(reinterpret_cast<uintptr_t>(this)) {
  refuse_during_capture("Another capture");
  if (watches_host) host_reads_.emplace();
  // Kernels can be joined only if a result does not take the memory of a recent input.
  context_.stream.pool.begin_rest(arena_);
  captured_here = this;
}

Graph::~Graph() {
  if (captured_here == this) captured_here = nullptr;
  // The encoded runs are the parent's to destroy.
  if (in_forked_child()) std::ignore = new (std::nothrow) auto(std::move(commands_));
  context_.stream.pool.dissolve(arena_);
}

Graph* Graph::capturing() {
  return captured_here;
}

Graph* Graph::capturing_on(const Context& context) {
  return captured_here != nullptr && &captured_here->context_ == &context ? captured_here : nullptr;
}

void Graph::end_capture() {
  TORCH_CHECK(captured_here == this, "a capture must end once, in the thread that began it");
  captured_here = nullptr;
  if (host_reads_) host_reads_->stop();
  // Nothing has been drawn yet.
  for (Draws& draws : draws_) {
    const std::scoped_lock lock(draws.generator.mutex());
    draws.generator.set_offset(draws.first);
  }
  const auto lock = lock_device(context_.mutex);
  context_.stream.pool.end_rest(arena_);
  run_passes();
  context_.stream.graphs_not_run.push_back(weak_from_this());
}

void Graph::add(Node node) {
  // Attention has a seed even without dropout.
  if (node.seed_at >= 0) node.generator = last_generator_;
  if (node.generator >= 0 || std::holds_alternative<Fill>(node.command)) end_run();
  node.renewed = std::exchange(renewed_, {});
  nodes_.push_back(std::move(node));
}

void Graph::add(Pause pause) {
  since_pause_.load += pause.load;
  since_pause_.traffic += pause.traffic;
  // What the stream already holds may be nearly a submission too, so a run takes half of one.
  const auto traffic = static_cast<double>(since_pause_.traffic);
  if (context_.stream.fills_submission(2 * since_pause_.load, 2 * traffic)) end_run();
}

void Graph::end_run() {
  if (since_pause_.load > 0 || since_pause_.traffic > 0)
    nodes_.push_back({std::exchange(since_pause_, {})});
}

void Graph::run_passes() {
  std::vector<Node> nodes = std::exchange(nodes_, {});
  for (const Node& node : nodes) {
    if (!node.writes_outside) rehearsal_.push_back(node.command);
  }
  fuse(
      nodes, [&](Range range) { return !context_.stream.pool.is_free(range.first); },
      [&](auto bytes) { return keep_constants(bytes).address(); });
  place_barriers(nodes);
  for (Node& node : nodes) {
    if (node.is_absorbed) continue;
    auto* dispatch = std::get_if<vulkan::Dispatch>(&node.command);
    // A random dispatch has other push constants in each replay.
    if (dispatch == nullptr || node.generator >= 0) {
      commands_.emplace_back(std::move(node));
      continue;
    }
    if (commands_.empty() || !std::holds_alternative<Run>(commands_.back()))
      commands_.emplace_back(Run());
    std::get<Run>(commands_.back()).dispatches.push_back(std::move(*dispatch));
  }
}

vulkan::Block Graph::allocate(uint64_t bytes) {
  vulkan::Block block = context_.stream.pool.allocate(bytes, arena_);
  renewed_.push_back({block.span().address(), bytes});
  return block;
}

vulkan::Span Graph::keep_constants(std::span<const std::byte> bytes) {
  // Not in the arena, where the graph's earlier commands may write.
  const vulkan::Span span =
      constants_.emplace_back(context_.stream.pool.allocate(bytes.size())).span();
  context_.queue.write(span, bytes);
  context_.stream.count_command();
  return span;
}

bool Graph::owns(uint64_t address) const {
  return context_.stream.pool.arena_of(address) == arena_;
}

bool Graph::watch(uint64_t address) {
  if (owns(address)) return false;
  context_.stream.pool.watch(arena_, address);
  return true;
}

void Graph::note(const Faults::Use& use) {
  const auto is_same = [&](const Faults::Use& other) { return other.slot == use.slot; };
  if (std::ranges::none_of(fault_uses_, is_same)) fault_uses_.push_back(use);
}

void Graph::note_draw(const at::Generator& generator) {
  const uint64_t seed = generator.current_seed();
  const uint64_t offset = generator.get_offset();
  const auto found = std::ranges::find(draws_, generator, &Draws::generator);
  last_generator_ = static_cast<int>(found - draws_.begin());
  Draws& draws =
      found != draws_.end() ? *found : draws_.emplace_back(Draws{generator, seed, offset});
  // Checkpointing goes back to a state from within the capture, which a replay can follow.
  if (seed != draws.seed || offset < draws.first) {
    refuse_during_capture("Restoring a generator's state from before the capture");
  }
  draws.count = std::max(draws.count, offset + 1 - draws.first);
}

void Graph::replay() {
  refuse_during_capture("A replay");
  // What torch.profiler gives the kernels' times to, since no op runs.
  RECORD_FUNCTION("Graph.replay", c10::ArrayRef<const c10::IValue>());
  TORCH_CHECK(!in_forked_child(), "gpuops: a forked process cannot replay its parent's graph");
  TORCH_CHECK(!context_.stream.pool.has_lost_memory(arena_),
              "Graph.replay: a tensor that the capture used has been freed, moved or resized. Keep "
              "such tensors alive and change them in place, or capture again.");
  const auto reader = host_reads_ ? host_reads_->reader_of_a_changed_one() : std::nullopt;
  TORCH_CHECK(
      !reader, "Graph.replay: a CPU tensor that ", reader.value_or(""),
      " read in the capture has changed, but the graph holds its old value. Put that tensor "
      "on the vulkan device, and capture again.");
  c10::SmallVector<std::array<uint64_t, 2>, 1> states;
  for (Draws& draws : draws_) {
    const std::scoped_lock lock(draws.generator.mutex());
    states.push_back({draws.generator.current_seed(), draws.generator.get_offset()});
    draws.generator.set_offset(states.back()[1] + draws.count);
  }

  const auto lock = lock_device(context_.mutex);
  mark_as_run();
  rehearsal_ = {};
  for (const Faults::Use& use : fault_uses_) context_.faults.use_again(use);
  Stream& stream = context_.stream;
  vulkan::Queue& queue = context_.queue;
  const Stream::Op op(stream);
  stream.unordered = Footprint::exclusive();
  for (auto& command : commands_) {
    if (auto* run = std::get_if<Run>(&command)) {
      stream.count_command();
      if (vulkan::profiling()) {
        for (const auto& [kernel, push, groups, independent] : run->dispatches)
          queue.dispatch(kernel, push, groups, independent);
        continue;
      }
      if (!run->encoded) run->encoded = queue.encode(run->dispatches);
      queue.run(run->encoded);
    } else if (const Node& node = std::get<Node>(command); node.generator < 0) {
      run_alone(node.command);
    } else {
      auto dispatch = std::get<vulkan::Dispatch>(node.command);
      std::array<uint64_t, 2> state{};
      std::memcpy(&state, &dispatch.push[node.seed_at], sizeof state);
      const auto [seed, offset] = states[node.generator];
      state = {seed, offset + state[1] - draws_[node.generator].first};
      std::memcpy(&dispatch.push[node.seed_at], &state, sizeof state);
      run_alone(dispatch);
    }
  }
  if (queue.is_recording()) stream.flush();
}

void Graph::run_alone(const Node::Command& command) {
  if (const auto* dispatch = std::get_if<vulkan::Dispatch>(&command)) {
    context_.queue.dispatch(dispatch->kernel, dispatch->push, dispatch->groups, false);
    context_.stream.count_command();
  } else if (const auto* fill = std::get_if<Fill>(&command)) {
    context_.queue.fill(fill->to, fill->bytes, fill->word);
  } else {
    context_.stream.pause(std::get<Pause>(command).load, std::get<Pause>(command).traffic);
  }
}

// Returns whether this is the first time.
bool Graph::mark_as_run() {
  auto& waiting = context_.stream.graphs_not_run;
  std::erase_if(waiting, [](const auto& graph) { return graph.expired(); });
  return std::erase_if(waiting, [this](const auto& graph) { return graph.lock().get() == this; }) >
         0;
}

void Graph::rehearse() {
  if (in_forked_child()) return;
  const auto lock = lock_device(context_.mutex);
  Stream& stream = context_.stream;
  if (!mark_as_run() || stream.pool.has_lost_memory(arena_)) return;
  // Its inputs may have no values yet, so a bad index among them is no error.
  context_.wait_idle();
  const std::vector<std::byte> faults = context_.faults.saved();
  const Stream::Op op(stream);
  for (const Node::Command& command : std::exchange(rehearsal_, {})) run_alone(command);
  stream.unordered = Footprint::exclusive();
  context_.wait_idle();
  context_.faults.restore(faults);
}

void Graph::rehearse_owner_of(Context& context, uint64_t address) {
  if (context.stream.graphs_not_run.empty()) return;
  std::vector<std::shared_ptr<Graph>> graphs;
  for (const auto& waiting : context.stream.graphs_not_run) {
    if (auto graph = waiting.lock()) graphs.push_back(std::move(graph));
  }
  // It may read the results of those before it.
  while (!graphs.empty() && !graphs.back()->owns(address)) graphs.pop_back();
  for (const auto& graph : graphs) graph->rehearse();
}

void refuse_during_capture(std::string_view what) {
  TORCH_CHECK(captured_here == nullptr, what,
              " cannot be part of a torch.vulkan.Graph, whose replays run on the GPU alone. Do it "
              "before or after the capture.");
}

}  // namespace gpuops::runtime
