#include "runtime/passes.h"

#include "vulkan/settings.h"

namespace gpuops::runtime {
namespace {

// How far back a node looks for one to join. It bounds the time of the pass.
constexpr size_t kMostDistance = 16;

std::vector<Rule>& rules() {
  static std::vector<Rule> all;
  return all;
}

// The last node that `second` must follow. It can run there, unless the stream may submit between.
std::optional<size_t> last_dependency(std::span<const Node> nodes, size_t second) {
  for (size_t i = second; i-- > second - std::min(second, kMostDistance);) {
    if (!std::holds_alternative<vulkan::Dispatch>(nodes[i].command)) break;
    if (!nodes[i].is_absorbed && nodes[i].footprint.conflicts_with(nodes[second].footprint))
      return i;
  }
  return std::nullopt;
}

// Whether anything after `first` but `second` uses a range that both do, before its memory is
// given out again.
bool is_needed(std::span<const Node> nodes, size_t first, size_t second, Range range,
               c10::function_ref<bool(Range)> is_held) {
  const auto overlaps = [&](Range other) { return !range.avoids(other); };
  for (size_t i = first + 1; i < nodes.size(); ++i) {
    if (i > second && std::ranges::any_of(nodes[i].renewed, overlaps)) return false;
    if (i != second && !nodes[i].is_absorbed && nodes[i].footprint.may_touch(range)) return true;
  }
  return is_held(range);
}

}  // namespace

void add_rule(Rule rule) {
  rules().push_back(std::move(rule));
}

void fuse(std::span<Node> nodes, c10::function_ref<bool(Range)> is_held) {
  if (vulkan::tuned("graph.fuse", 1) == 0) return;
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node& second = nodes[i];
    const auto found = last_dependency(nodes, i);
    if (!found) continue;
    Node& first = nodes[*found];
    const auto needed = [&](Range range) { return is_needed(nodes, *found, i, range, is_held); };
    const auto joins = [&](const Rule& rule) { return rule(first, second, needed); };
    if (std::ranges::none_of(rules(), joins)) continue;
    first.footprint.add(second.footprint);
    first.writes_outside |= second.writes_outside;
    second.is_absorbed = true;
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
