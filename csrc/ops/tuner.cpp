#include "ops/tuner.h"

#include <ATen/ops/equal.h>
#include <c10/util/hash.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"

namespace gpuops::ops::tuner {
namespace {

using Clock = std::chrono::steady_clock;
using Rivals = std::span<const vulkan::Specialization>;
using Seconds = std::chrono::duration<double>;

// For a whole process. Kinds that find none of it left wait for the next.
constexpr int64_t kBudgetMilliseconds = 20'000;
// A turn is long enough to dwarf its submission.
constexpr double kTurnSeconds = 0.002;
constexpr int kMostRepeats = 128;
constexpr int kSteadyRounds = 2;
constexpr int kMostRounds = 8;
// A smaller gain may be noise, and is not worth another pipeline.
constexpr double kLeastGain = 0.02;

struct State {
  std::mutex mutex;
  std::map<std::pair<int, size_t>, size_t> winners;  // by device and kind
  std::recursive_mutex timing;                       // guards the rest
  Seconds spent{};
  Seconds longest_step{};
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

template <class Item, size_t kCount>
size_t hash_of(std::span<Item, kCount> items) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(items.data()), items.size_bytes()});
}

size_t hash_of(const vulkan::Specialization& kernel) {
  return c10::hash_combine(c10::get_hash(kernel.shader, kernel.variant),
                           hash_of(std::span(kernel.constants)));
}

// A file for each kind needs no lock, and one that is damaged names no rival.
std::filesystem::path file_for(const DeviceInfo& device, const vulkan::Specialization& first,
                               size_t kind) {
  const size_t build = hash_of(vulkan::spirv_of(first));
  const size_t driver = c10::get_hash(device.name, device.driver, hash_of(std::span(device.uuid)));
  return platform::cache_folder() / "gpuops" / "tuning" / std::to_string(driver) /
         std::to_string(c10::hash_combine(build, kind));
}

std::optional<size_t> read_winner(const std::filesystem::path& file, Rivals rivals) {
  size_t stored = 0;
  std::ifstream(file) >> stored;
  const auto found =
      std::ranges::find(rivals, stored, [](const auto& rival) { return hash_of(rival); });
  return found == rivals.end() ? std::nullopt : std::optional<size_t>(found - rivals.begin());
}

void write_winner(const std::filesystem::path& file, const vulkan::Specialization& winner) {
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  std::ofstream(file) << hash_of(winner) << '\n';
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  const auto bits = a.element_size() == 4 ? at::kInt : at::kShort;
  return at::equal(a.view(bits), b.view(bits));
}

class Contest {
 public:
  Contest(runtime::Context& context, size_t rivals, Trial<size_t> trial)
      : context_(context), trial_(trial), has_qualified_(rivals), shares_(rivals, INFINITY) {}

  // Nothing, if the time ran out or the GPU was never steady.
  std::optional<size_t> winner() {
    wait();
    // All are compiled at once, and before any is timed, since a GPU lowers its clock meanwhile.
    for (size_t rival = 0; rival < shares_.size(); ++rival) {
      if (!within_budget([&] { trial_(rival, 0); })) return std::nullopt;
    }
    std::vector<Tensor> expected;
    for (size_t rival = 0; rival < shares_.size(); ++rival) {
      const auto qualify = [&] {
        const std::vector<Tensor> results = trial_(rival, 1);
        if (rival == 0) expected = results;
        has_qualified_[rival] = std::ranges::equal(results, expected, have_same_bits);
      };
      if (!within_budget(qualify)) return std::nullopt;
    }
    expected.clear();
    int steady = 0;
    for (int round = 0; round < kMostRounds && steady < kSteadyRounds; ++round) {
      if (!within_budget([&] { steady += take_round() ? 1 : 0; })) return std::nullopt;
    }
    if (steady == 0) return std::nullopt;
    shares_[0] = 1 - kLeastGain;
    return std::ranges::min_element(shares_) - shares_.begin();
  }

  static bool has_time() {
    const std::chrono::milliseconds budget(tuned("tuner.milliseconds", kBudgetMilliseconds));
    return state().spent + 2 * state().longest_step < budget;
  }

 private:
  void wait() {
    const auto lock = runtime::lock_device(context_.mutex);
    context_.wait_idle();
  }

  bool within_budget(c10::function_ref<void()> step) {
    if (!has_time()) return false;
    const auto start = Clock::now();
    step();
    const Seconds taken = Clock::now() - start;
    state().spent += taken;
    state().longest_step = std::max(state().longest_step, taken);
    return true;
  }

  double seconds_of(size_t rival) {
    const auto start = Clock::now();
    trial_(rival, repeats_);
    wait();
    return Seconds(Clock::now() - start).count();
  }

  // A GPU may take a second to regain its clock, and has other programs to run. So a round counts
  // only if the first rival takes as long at its end as at its start.
  bool take_round() {
    std::vector<double> seconds(shares_.size(), INFINITY);
    for (size_t rival = 0; rival < seconds.size(); ++rival) {
      if (has_qualified_[rival]) seconds[rival] = seconds_of(rival);
    }
    const double again = seconds_of(0);
    if (again < kTurnSeconds / 2 && repeats_ < kMostRepeats) {
      repeats_ = std::min(static_cast<int>(repeats_ * kTurnSeconds / again), kMostRepeats);
      return false;
    }
    const double drift = 100 * std::abs(again - seconds[0]) / again;
    if (drift > static_cast<double>(tuned("tuner.drift_percent", 10))) return false;
    for (size_t rival = 1; rival < seconds.size(); ++rival)
      shares_[rival] = std::min(shares_[rival], seconds[rival] / std::min(again, seconds[0]));
    return true;
  }

  runtime::Context& context_;
  Trial<size_t> trial_;
  std::vector<bool> has_qualified_;
  std::vector<double> shares_;  // of the first rival's time
  int repeats_ = 1;
};

std::optional<size_t> hold_contest(runtime::Context& context, const std::filesystem::path& file,
                                   Rivals rivals, Trial<size_t> trial) {
  const std::unique_lock lock(state().timing, std::try_to_lock);
  if (!lock || runtime::Graph::capturing_on(context) != nullptr || vulkan::profiling())
    return std::nullopt;
  if (!Contest::has_time()) return 0;
  if (state().spent == Seconds::zero()) {
    std::cerr << "gpuops: timing kernels for new shapes on " << context.info().name
              << ". This takes at most 20 s, and the winners are kept in "
              << file.parent_path().string() << '\n';
  }
  try {
    const auto winner = Contest(context, rivals.size(), trial).winner();
    if (winner) write_winner(file, rivals[*winner]);
    return winner.value_or(0);
  } catch (const c10::OutOfMemoryError&) {
    return 0;  // the work itself needs less
  }
}

}  // namespace

bool is_worth_choosing(double flops) {
  return flops >= static_cast<double>(tuned("tuner.least_flops", int64_t{1} << 29));
}

size_t choose_index(c10::Device device, Rivals rivals, c10::IntArrayRef kind, Trial<size_t> trial) {
  if (const int64_t forced = tuned("tuner.rival", -1); forced >= 0) return forced % rivals.size();
  if (rivals.size() == 1 || !device.is_privateuseone()) return 0;
  runtime::Context& context = runtime::context_for(device);
  if (tuned("tuner", context.info().is_software() ? 0 : 1) == 0) return 0;
  const std::pair key(context.info().index,
                      c10::get_hash(hash_of(rivals[0]),
                                    hash_of(std::span(kind.data(), kind.size())), rivals.size()));
  {
    const std::scoped_lock lock(state().mutex);
    if (const auto found = state().winners.find(key); found != state().winners.end())
      return found->second;
  }
  const auto file = file_for(context.info(), rivals[0], key.second);
  auto winner = read_winner(file, rivals);
  if (!winner) winner = hold_contest(context, file, rivals, trial);
  if (!winner) return 0;
  const std::scoped_lock lock(state().mutex);
  return state().winners[key] = *winner;
}

}  // namespace gpuops::ops::tuner
