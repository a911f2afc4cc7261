// What a capture holds, and the passes that run over it when it ends. They know no op: each rule
// for joining kernels stands with the op whose kernel does the joined work.
#pragma once

#include <c10/util/FunctionRef.h>

#include <any>
#include <functional>
#include <variant>

#include "runtime/footprint.h"
#include "vulkan/memory/buffer.h"
#include "vulkan/queue/kernel.h"

namespace gpuops::runtime {

struct Fill {
  vulkan::Span to;
  uint64_t bytes;
  uint32_t word;
};

// Where the stream may submit. A load is a share of one submission's budget.
struct Pause {
  double load;
  int64_t traffic;  // in bytes
};

struct Node {
  using Command = std::variant<vulkan::Dispatch, Fill, Pause>;

  Command command;
  Footprint footprint;  // what its op had marked by then
  // What the op says that it computes, or else its vulkan::Call.
  std::any meaning;
  // Allocated since the node before, so nothing needs what was there.
  std::vector<Range> renewed;
  bool starts_op = true;
  bool writes_outside = false;  // of the graph's own memory
  bool is_absorbed = false;     // an earlier node does its work
  // Where in the push constants a generator's seed and then its offset lie, and which one's.
  int seed_at = -1;
  int generator = -1;
};

// Whether anything but the two nodes of a join can see what the first of them leaves in a range.
using IsNeeded = c10::function_ref<bool(Range)>;
using Rule = std::function<bool(Node& first, const Node& second, IsNeeded is_needed)>;
void add_rule(Rule rule);

// Registers a rule for a node that means `Second`, where the last node that it depends on means
// `First`. It returns the call that does the work of both, if there is one.
struct FusionRule {
  template <class Joined, class First, class Second>
  explicit FusionRule(std::optional<Joined> (*join)(First, Second, IsNeeded)) {
    add_rule([join](Node& first, const Node& second, IsNeeded is_needed) {
      const auto* a = std::any_cast<First>(&first.meaning);
      const auto* b = std::any_cast<Second>(&second.meaning);
      const auto both = a != nullptr && b != nullptr ? join(*a, *b, is_needed) : std::nullopt;
      if (!both) return false;
      auto& dispatch = std::get<vulkan::Dispatch>(first.command);
      dispatch = both->dispatch(dispatch.independent);
      first.meaning = *both;
      return true;
    });
  }
};

// A replayed decoding step spends as long on its barriers as on reading the weights. `is_held`
// tells whether a range is still allocated after the last node.
void fuse(std::span<Node> nodes, c10::function_ref<bool(Range)> is_held);
// Leaves `independent` set only on the dispatches that need no barrier.
void place_barriers(std::span<Node> nodes);

}  // namespace gpuops::runtime
