#include "runtime/passes.h"

#include "vulkan/settings.h"

namespace gpuops::runtime {
namespace {

using IsHeld = c10::function_ref<bool(Range)>;

// How far back a node looks for one to join. It bounds the time of the pass.
constexpr size_t kMostDistance = 24;

std::vector<Rule>& rules(Joint joint) {
  static std::array<std::vector<Rule>, 3> all;
  return all.at(static_cast<size_t>(joint));
}

// Whether anything after `first` but `second` uses a range that `first` does, before its memory is
// given out again.
bool is_needed(std::span<const Node> nodes, size_t first, size_t second, Range range,
               IsHeld is_held) {
  const auto overlaps = [&](Range other) { return !range.avoids(other); };
  for (size_t i = first + 1; i < nodes.size(); ++i) {
    if (i > second && std::ranges::any_of(nodes[i].renewed, overlaps)) return false;
    if (i != second && !nodes[i].is_absorbed && nodes[i].footprint.may_touch(range)) return true;
  }
  return is_held(range);
}

bool apply_rules(std::span<Node> nodes, size_t first, size_t second, Joint joint, IsHeld is_held) {
  const auto needed = [&](Range range) { return is_needed(nodes, first, second, range, is_held); };
  const Surroundings around{needed, nodes[first].footprint};
  return std::ranges::any_of(
      rules(joint), [&](const Rule& rule) { return rule(nodes[first], nodes[second], around); });
}

// The latest first. Work does not move past a place where the stream may submit.
c10::SmallVector<size_t, kMostDistance> dispatches_before(std::span<const Node> nodes,
                                                          size_t node) {
  c10::SmallVector<size_t, kMostDistance> found;
  for (size_t i = node; i-- > node - std::min(node, kMostDistance);) {
    if (!std::holds_alternative<vulkan::Dispatch>(nodes[i].command)) break;
    if (!nodes[i].is_absorbed) found.push_back(i);
  }
  return found;
}

// Work that moves up takes along the news that nothing needs what its results replace.
void renew_earlier(std::span<Node> nodes, size_t first, size_t second) {
  const auto passed = nodes.subspan(first, second - first);
  for (const Node& node : nodes.subspan(first + 1, second - first)) {
    for (const Range range : node.renewed) {
      const auto touches = [&](const Node& other) { return other.footprint.may_touch(range); };
      if (std::ranges::none_of(passed, touches)) nodes[first].renewed.push_back(range);
    }
  }
}

void join_to_earlier(std::span<Node> nodes, size_t second, IsHeld is_held) {
  for (const size_t first : dispatches_before(nodes, second)) {
    const bool depends = nodes[first].footprint.conflicts_with(nodes[second].footprint);
    if (apply_rules(nodes, first, second, depends ? Joint::Follows : Joint::Beside, is_held)) {
      renew_earlier(nodes, first, second);
      nodes[first].footprint.add(nodes[second].footprint);
      nodes[second].is_absorbed = true;
      return;
    }
    if (depends) return;
  }
}

void repeat_earlier(std::span<Node> nodes, size_t second, IsHeld is_held) {
  Footprint& own = nodes[second].footprint;
  c10::SmallVector<size_t, kMostDistance> later{second};
  for (const size_t first : dispatches_before(nodes, second)) {
    const Footprint& made = nodes[first].footprint;
    const auto spoils = [&](size_t i) { return nodes[i].footprint.may_write_into(made); };
    if (made.conflicts_with(own) && std::ranges::none_of(later, spoils) &&
        apply_rules(nodes, first, second, Joint::Repeats, is_held)) {
      own.bypass(made);
      nodes[first].is_absorbed = !made.writes_any([&](Range range) {
        return own.may_touch(range) || is_needed(nodes, first, second, range, is_held);
      });
    }
    later.push_back(first);
  }
}

}  // namespace

void add_rule(Joint joint, Rule rule) {
  rules(joint).push_back(std::move(rule));
}

void fuse(std::span<Node> nodes, IsHeld is_held, Keep keep) {
  if (vulkan::tuned("graph.fuse", 1) == 0) return;
  // In this order, a result that several products read has one reader by the time it is repeated.
  for (const auto pass : {join_to_earlier, repeat_earlier}) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (nodes[i].meaning.has_value() && !nodes[i].is_absorbed) pass(nodes, i, is_held);
    }
  }
  for (Node& node : nodes) {
    if (node.lower == nullptr || node.is_absorbed) continue;
    auto& dispatch = std::get<vulkan::Dispatch>(node.command);
    const bool independent = dispatch.independent;
    dispatch = node.lower(node.meaning, keep);
    dispatch.independent = independent;
  }
}

void place_barriers(std::span<Node> nodes) {
  Footprint unordered = Footprint::exclusive();
  const Node* last = nullptr;
  bool has_new_op = false;
  for (Node& node : nodes) {
    auto* dispatch = std::get_if<vulkan::Dispatch>(&node.command);
    if (dispatch == nullptr) continue;
    has_new_op |= node.starts_op;
    if (node.is_absorbed) continue;
    // An op has said itself which of its own dispatches are independent.
    if (std::exchange(has_new_op, false) && last != nullptr) unordered.add(last->footprint);
    dispatch->independent = unordered.admit(node.footprint, dispatch->independent);
    last = &node;
  }
}

}  // namespace gpuops::runtime
