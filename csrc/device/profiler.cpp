// Hands the kernels' times to torch.profiler, as a child profiler of Kineto.
#include "device/device.h"

// torch may be built without Kineto, and on Windows it exports none of it.
#if defined(_WIN32) || !__has_include(<kineto/libkineto.h>)

void gpuops::device::register_profiler() {}

#else

// As torch builds Kineto. It exports nothing of fmt.
#define KINETO_NAMESPACE libkineto
#define FMT_HEADER_ONLY
#include <kineto/libkineto.h>
#include <kineto/output_base.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <algorithm>
#include <cmath>

#include "runtime/devices.h"
#include "vulkan/queue/profiler.h"

namespace gpuops::device {
namespace {

namespace torch_profiler = torch::profiler::impl;
using libkineto::ActivityType;
using libkineto::GenericTraceActivity;
using libkineto::ITraceActivity;
using vulkan::KernelTime;
using ActivityTypes = std::set<ActivityType>;

// Ids join a launch to its kernel. CUDA's may be in the same trace, and count from 1.
constexpr int32_t kFirstId = 1 << 30;

// The ops and annotations that this thread is inside. The innermost labels its kernels.
class OpenOps {
 public:
  // A profile may stop inside an op, whose end it then never hears of.
  static OpenOps& in(uint64_t session) {
    thread_local OpenOps ops;
    if (std::exchange(ops.session_, session) != session) ops.ids_.clear();
    return ops;
  }

  void enter(uint64_t id) {
    ids_.push_back(id);
    vulkan::label_kernels(id);
  }
  void leave() {
    if (!ids_.empty()) ids_.pop_back();
    vulkan::label_kernels(ids_.empty() ? 0 : ids_.back());
  }

 private:
  uint64_t session_ = 0;
  std::vector<uint64_t> ids_;
};

// N for `vulkan:N`. A GPU that serves only CPU tensors comes after those.
int32_t track_of(int vulkan_index) {
  const std::vector<int>& indices = runtime::torch_devices();
  const auto found = std::ranges::find(indices, vulkan_index);
  return static_cast<int32_t>(found - indices.begin()) +
         (found == indices.end() ? vulkan_index : 0);
}

GenericTraceActivity activity(ActivityType type, const std::string& name, int32_t id,
                              const ITraceActivity* op) {
  static const auto* const span = new libkineto::TraceSpan(0, 0, "vulkan");
  GenericTraceActivity made(*span, type, name);
  made.id = id;
  made.linked = op;
  made.addMetadata("correlation", id);
  return made;
}

GenericTraceActivity run_of(const KernelTime& kernel, int32_t id, const ITraceActivity* op) {
  GenericTraceActivity run = activity(ActivityType::CONCURRENT_KERNEL, kernel.name, id, op);
  run.device = track_of(kernel.device);
  run.startTime = kernel.start_ns;
  run.endTime =
      kernel.start_ns + (std::isnan(kernel.gpu_us) ? 0 : std::llround(kernel.gpu_us * 1000));
  run.addMetadata("device", run.device);
  run.addMetadata("stream", run.resource);
  run.addMetadata("threads", kernel.threads);
  run.addMetadata("groups", kernel.groups);
  return run;
}

GenericTraceActivity launch_of(const KernelTime& kernel, int32_t id, const ITraceActivity& op) {
  GenericTraceActivity launch =
      activity(ActivityType::PRIVATEUSE1_RUNTIME, "vkCmdDispatch", id, &op);
  launch.device = static_cast<int32_t>(op.deviceId());
  launch.resource = static_cast<int32_t>(op.resourceId());
  // torch only approximates the system's clock, and nests events by their times.
  const int64_t op_end = op.timestamp() + std::max<int64_t>(op.duration(), 0);
  launch.startTime = std::clamp(kernel.recording_began_ns, op.timestamp(), op_end);
  launch.endTime = std::clamp(kernel.recording_ended_ns, launch.startTime, op_end);
  return launch;
}

void draw_arrow(GenericTraceActivity& from, GenericTraceActivity& to) {
  to.flow.id = to.id;
  to.flow.type = libkineto::kLinkAsyncCpuGpu;
  from.flow = to.flow;
  from.flow.start = 1;
}

// torch.autograd.profiler without `use_kineto` still runs Kineto, but asks it for no kernels.
bool is_timing_by_events() {
  return torch_profiler::profilerEnabled() &&
         torch_profiler::getProfilerConfig().state ==
             torch_profiler::ProfilerState::KINETO_PRIVATEUSE1_FALLBACK;
}

// That mode puts an event on each side of every op. The session times the kernels instead, so
// these record nothing, where torch's own would raise.
struct NoEvents final : torch_profiler::ProfilerStubs {
  using Event = torch_profiler::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* /*device*/, Event* /*event*/, int64_t* /*ns*/) const override {}
  float elapsed(const Event* /*start*/, const Event* /*end*/) const override { return 0; }
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)> /*action*/) const override {}
  void synchronize() const override {}
};

// One cycle of a profile. Kineto does not recover from an exception, so this throws none.
class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(ActivityTypes wanted) : wanted_(std::move(wanted)) {}
  ~Session() override {
    if (mark_) vulkan::stop_profile(*mark_);
  }

  void start() override {
    if (mark_ || !(wanted_.contains(ActivityType::CONCURRENT_KERNEL) || is_timing_by_events()))
      return;
    runtime::drain();
    mark_ = vulkan::start_profile();
  }
  void stop() override {
    if (!mark_) return;
    runtime::drain();
    kernels_ = vulkan::stop_profile(*mark_);
    mark_.reset();
  }

  void pushCorrelationId(uint64_t id) override { OpenOps::in(number_).enter(id); }
  void popCorrelationId() override { OpenOps::in(number_).leave(); }
  void pushUserCorrelationId(uint64_t id) override { pushCorrelationId(id); }
  void popUserCorrelationId() override { popCorrelationId(); }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t /*id*/) { return nullptr; }, 0, 0);
  }
  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op,
                    int64_t /*start*/, int64_t /*end*/) override {
    int32_t id = kFirstId;
    for (const KernelTime& kernel : kernels_) {
      const ITraceActivity* op =
          kernel.label != 0 ? find_op(static_cast<int32_t>(kernel.label)) : nullptr;
      GenericTraceActivity run = run_of(kernel, ++id, op);
      if (op != nullptr && wanted_.contains(ActivityType::PRIVATEUSE1_RUNTIME)) {
        GenericTraceActivity launch = launch_of(kernel, id, *op);
        draw_arrow(launch, run);
        logger.handleGenericActivity(launch);
      }
      logger.handleGenericActivity(run);
    }
    name_tracks(logger);
  }

  // The logger has copies of all, and a session could name only one device here.
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return nullptr; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::vector<std::string> errors() override { return {}; }

 private:
  void name_tracks(libkineto::ActivityLogger& logger) const {
    std::set<int> named;
    for (const KernelTime& kernel : kernels_) {
      if (!named.insert(kernel.device).second) continue;
      const int64_t track = track_of(kernel.device);
      logger.handleDeviceInfo({track, track + libkineto::kExceedMaxPid,
                               runtime::devices()[kernel.device].name, c10::str("GPU ", track)},
                              kernel.start_ns);
      // The order of these numbers differs between versions of torch.
      libkineto::ResourceInfo queue{0, 0, 0, "vulkan queue"};
      queue.deviceId = track;
      logger.handleResourceInfo(queue, kernel.start_ns);
    }
  }

  static inline std::atomic<uint64_t> sessions_{0};

  uint64_t number_ = ++sessions_;
  ActivityTypes wanted_;
  std::optional<size_t> mark_;
  std::vector<KernelTime> kernels_;
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  using Made = std::unique_ptr<libkineto::IActivityProfilerSession>;

  const std::string& name() const override { return name_; }
  const ActivityTypes& availableActivities() const override { return available_; }

  Made configure(const ActivityTypes& wanted, const libkineto::Config& /*config*/) override {
    return std::make_unique<Session>(wanted);
  }
  Made configure(int64_t /*start_ms*/, int64_t /*duration_ms*/, const ActivityTypes& wanted,
                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "vulkan";
  ActivityTypes available_{ActivityType::CONCURRENT_KERNEL, ActivityType::PRIVATEUSE1_RUNTIME};
};

}  // namespace

// Not through torch's PrivateUse1ProfilerRegistry, which torch 2.11 lacks, and which is passed over
// when the default activities include CUDA.
void register_profiler() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
  torch_profiler::registerPrivateUse1Methods(new NoEvents);
}

}  // namespace gpuops::device

#endif
