// `torch.vulkan.Graph`: the commands of one thread's ops, kept instead of run, to be replayed.
//
// Passes rewrite them when the capture ends. The first replay encodes each run of dispatches for
// all the later ones. A run ends where the stream may have to submit, so the watchdog's budget is
// as for any op.
#pragma once

#include <ATen/core/Generator.h>

#include <variant>
#include <vector>

#include "runtime/faults.h"
#include "runtime/host_reads.h"
#include "runtime/passes.h"
#include "vulkan/memory/pool.h"

namespace gpuops::vulkan {
struct Sequence;
}  // namespace gpuops::vulkan

namespace gpuops::runtime {

class Context;

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  // Starts to capture this thread's ops on `device`.
  GPUOPS_API Graph(c10::Device device, bool watches_host);
  GPUOPS_API ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  GPUOPS_API void end_capture();
  // Raises if a tensor that the ops use has been freed, or if one on the host has changed.
  GPUOPS_API void replay();
  // Unless it has run, runs the commands that write its own memory alone. A tensor that was made
  // in the capture, and may be in some cache by now, then has values, and no other has changed.
  GPUOPS_API void rehearse();
  // Comes before anything but a graph uses the memory at `address`. Needs the context's mutex.
  static void rehearse_owner_of(Context& context, uint64_t address);
  GPUOPS_API bool owns(uint64_t address) const;

  // The one that this thread is capturing, if any.
  GPUOPS_API static Graph* capturing();
  static Graph* capturing_on(const Context& context);

  void add(Node node);
  void add(Pause pause);
  // Memory that nothing outside the graph is given until the graph is destroyed.
  vulkan::Block allocate(uint64_t bytes);
  // The same, with these bytes in it from now on.
  vulkan::Span keep_constants(std::span<const std::byte> bytes);
  // For memory that the next dispatches use. Returns whether it is outside the graph's own.
  bool watch(uint64_t address);
  void note(const Faults::Use& use);
  // Comes before an op advances `generator`, and before its dispatches.
  void note_draw(const at::Generator& generator);

 private:
  struct Run {
    std::vector<vulkan::Dispatch> dispatches;
    std::shared_ptr<const vulkan::Sequence> encoded;
  };
  // A replay draws from the generator's offset at that time, as the capture did from `first`.
  struct Draws {
    at::Generator generator;
    uint64_t seed;
    uint64_t first;
    uint64_t count = 0;
  };

  void end_run();
  void run_passes();
  void run_alone(const Node::Command& command);
  bool mark_as_run();

  Context& context_;
  uint64_t arena_;
  std::vector<Node> nodes_;  // until the capture ends
  std::vector<Range> renewed_;
  std::vector<std::variant<Run, Node>> commands_;
  std::vector<Node::Command> rehearsal_;  // as captured, until it has run
  Pause since_pause_{};
  std::vector<vulkan::Block> constants_;
  std::vector<Draws> draws_;
  int last_generator_ = -1;
  std::vector<Faults::Use> fault_uses_;
  std::optional<HostReads> host_reads_;
};

// Raises if this thread is capturing. `what` is the subject of a sentence.
void refuse_during_capture(std::string_view what);

}  // namespace gpuops::runtime
