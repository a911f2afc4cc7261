#include "bridge/graph.h"

#include <c10/util/overloaded.h>

#include <cstring>

#include "bridge/context.h"
#include "bridge/devices.h"
#include "bridge/interrupt.h"

namespace gpuops::bridge {
namespace {

thread_local Graph* captured_here = nullptr;

}  // namespace

Graph::Graph(c10::Device device)
    : context_(context_for(device)), arena_(reinterpret_cast<uintptr_t>(this)) {
  refuse_during_capture("Another capture");
  captured_here = this;
}

Graph::~Graph() {
  if (captured_here == this) captured_here = nullptr;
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
  // Nothing has been drawn yet.
  for (Draws& draws : draws_) {
    const std::scoped_lock lock(draws.generator.mutex());
    draws.generator.set_offset(draws.first);
  }
}

void Graph::add(Dispatch dispatch) {
  if (dispatch.seed_at >= 0) dispatch.generator = last_generator_;
  commands_.emplace_back(std::move(dispatch));
}

vulkan::Block Graph::allocate(uint64_t bytes) {
  return context_.stream.pool.allocate(bytes, arena_);
}

vulkan::Span Graph::keep_constants(std::span<const std::byte> bytes) {
  // Not in the arena, where the graph's earlier commands may write.
  const vulkan::Span span =
      constants_.emplace_back(context_.stream.pool.allocate(bytes.size())).span();
  context_.queue.write(span, bytes);
  context_.stream.count_command();
  return span;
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
  c10::SmallVector<std::array<uint64_t, 2>, 1> states;
  for (Draws& draws : draws_) {
    const std::scoped_lock lock(draws.generator.mutex());
    states.push_back({draws.generator.current_seed(), draws.generator.get_offset()});
    draws.generator.set_offset(states.back()[1] + draws.count);
  }

  TORCH_CHECK(!in_forked_child(), "gpuops: a forked process cannot replay its parent's graph");
  const auto lock = lock_device(context_.mutex);
  Stream& stream = context_.stream;
  vulkan::Queue& queue = context_.queue;
  const Stream::Op op(stream);
  stream.unordered = Footprint::unknown();
  const auto encode = c10::overloaded(
      [&](const Dispatch& dispatch) {
        std::span<const std::byte> push = dispatch.push;
        std::vector<std::byte> redrawn;
        if (dispatch.generator >= 0) {
          push = redrawn = dispatch.push;
          std::array<uint64_t, 2> state{};
          std::memcpy(&state, &redrawn[dispatch.seed_at], sizeof state);
          const auto [seed, offset] = states[dispatch.generator];
          state = {seed, offset + state[1] - draws_[dispatch.generator].first};
          std::memcpy(&redrawn[dispatch.seed_at], &state, sizeof state);
        }
        queue.dispatch(dispatch.kernel, push, dispatch.groups, dispatch.independent);
        stream.count_command();
      },
      [&](const Fill& fill) { queue.fill(fill.to, fill.bytes, fill.word); },
      [&](Pause pause) { stream.pause(pause.load, pause.traffic); });
  for (const auto& command : commands_) std::visit(encode, command);
  if (queue.is_recording()) stream.flush();
}

void refuse_during_capture(std::string_view what) {
  TORCH_CHECK(captured_here == nullptr, what,
              " cannot be part of a torch.vulkan.Graph, whose replays run on the GPU alone. Do it "
              "before or after the capture.");
}

}  // namespace gpuops::bridge
