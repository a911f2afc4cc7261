// `torch.vulkan.Graph`: the commands of one thread's ops, kept instead of run, to be replayed.
//
// A replay encodes them into the stream again. That costs about a microsecond each, and leaves the
// watchdog's budget, profiles and the pipeline cache as they are for any op.
#pragma once

#include <ATen/core/Generator.h>

#include <variant>
#include <vector>

#include "bridge/footprint.h"
#include "vulkan/kernel.h"
#include "vulkan/pool.h"

namespace gpuops::bridge {

class Context;

class Graph {
 public:
  struct Dispatch {
    vulkan::Specialization kernel;
    std::vector<std::byte> push;
    int64_t groups;
    bool independent;
    int seed_at;  // where in `push` a generator's seed and then its offset lie, or -1
    int generator = -1;
  };
  struct Fill {
    vulkan::Span to;
    uint64_t bytes;
    uint32_t word;
  };
  // Where the stream may submit.
  struct Pause {
    double load;
    int64_t traffic;
  };

  // Starts to capture this thread's ops on `device`.
  GPUOPS_API explicit Graph(c10::Device device);
  GPUOPS_API ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  GPUOPS_API void end_capture();
  GPUOPS_API void replay();

  // The one that this thread is capturing, if any.
  GPUOPS_API static Graph* capturing();
  static Graph* capturing_on(const Context& context);

  void add(Dispatch dispatch);
  void add(const Fill& fill) { commands_.emplace_back(fill); }
  void add(Pause pause) { commands_.emplace_back(pause); }
  // Memory that nothing outside the graph is given until the graph is destroyed.
  vulkan::Block allocate(uint64_t bytes);
  // The same, written now and never again.
  vulkan::Span keep_constants(std::span<const std::byte> bytes);
  // Comes before an op advances `generator`, and before its dispatches.
  void note_draw(const at::Generator& generator);

  Footprint unordered = Footprint::unknown();  // as the stream's

 private:
  // A replay draws from the generator's offset at that time, as the capture did from `first`.
  struct Draws {
    at::Generator generator;
    uint64_t seed;
    uint64_t first;
    uint64_t count = 0;
  };

  Context& context_;
  uint64_t arena_;
  std::vector<std::variant<Dispatch, Fill, Pause>> commands_;
  std::vector<vulkan::Block> constants_;
  std::vector<Draws> draws_;
  int last_generator_ = -1;
};

// Raises if this thread is capturing. `what` is the subject of a sentence.
void refuse_during_capture(std::string_view what);

}  // namespace gpuops::bridge
