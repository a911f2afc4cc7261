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

// Puts constants where kernels can read them, and gives the address.
using Keep = c10::function_ref<uint64_t(std::span<const std::byte>)>;

struct Node {
  using Command = std::variant<vulkan::Dispatch, Fill, Pause>;

  Command command;
  Footprint footprint;  // what its op had marked by then, unless the op has narrowed that
  // What the op says that it computes, or else its vulkan::Call.
  std::any meaning;
  // Makes the dispatch anew, if a rule has changed the meaning.
  vulkan::Dispatch (*lower)(const std::any& meaning, Keep keep) = nullptr;
  // Allocated since the node before, so nothing needs what was there.
  std::vector<Range> renewed;
  bool starts_op = true;
  bool writes_outside = false;  // of the graph's own memory
  bool is_absorbed = false;     // other nodes do its work
  // Where in the push constants a generator's seed and then its offset lie, and which one's.
  int seed_at = -1;
  int generator = -1;
};

// How a node stands to an earlier one that it is joined with.
enum class Joint : uint8_t {
  Follows,  // that is the last that it depends on, and will do the work of both
  Beside,   // the same, but it depends neither on that one nor on any between them
  // It works out for itself what it read from that one, which goes if nothing else needs it.
  Repeats,
};

struct Surroundings {
  // Whether anything but the two nodes can see what the first of them leaves in a range.
  c10::function_ref<bool(Range)> is_needed;
  const Footprint& first;
};

using Rule = std::function<bool(Node& first, Node& second, const Surroundings& around)>;
void add_rule(Joint joint, Rule rule);

// A type with `of` is what an op shows of its own meanings to the rules of other ops.
template <class Meaning>
std::optional<Meaning> meaning_as(const std::any& meaning) {
  if constexpr (requires { Meaning::of(meaning); }) {
    return Meaning::of(meaning);
  } else {
    const auto* found = std::any_cast<Meaning>(&meaning);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
}

// Registers a rule for a node that means `Second` and an earlier one that means `First`. It returns
// what does the work of both, if anything does: a vulkan::Call, or what is `lowered` to one.
struct FusionRule {
  template <class Joined, class First, class Second>
  explicit FusionRule(std::optional<Joined> (*join)(First, Second, const Surroundings&),
                      Joint joint = Joint::Follows) {
    add_rule(joint, [join, joint](Node& first, Node& second, const Surroundings& around) {
      const auto b = meaning_as<Second>(second.meaning);
      const auto a = b ? meaning_as<First>(first.meaning) : std::nullopt;
      const auto both = a && b ? join(*a, *b, around) : std::nullopt;
      if (!both) return false;
      Node& kept = joint == Joint::Repeats ? second : first;
      kept.meaning = *both;
      kept.lower = [](const std::any& meaning, Keep keep) {
        const auto& joined = std::any_cast<const Joined&>(meaning);
        if constexpr (requires { joined.lowered(keep); }) {
          return joined.lowered(keep).dispatch();
        } else {
          return joined.dispatch();
        }
      };
      return true;
    });
  }
};

// A replayed decoding step spends as long on its barriers as on reading the weights. `is_held`
// tells whether a range is still allocated after the last node.
void fuse(std::span<Node> nodes, c10::function_ref<bool(Range)> is_held, Keep keep);
// Leaves `independent` set only on the dispatches that need no barrier.
void place_barriers(std::span<Node> nodes);

}  // namespace gpuops::runtime
