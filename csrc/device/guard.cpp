// torch's view of devices, streams and events. Every stream is the device's one queue.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/device.h"
#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"

namespace gpuops::device {
namespace {

thread_local c10::DeviceIndex current_index = 0;

struct Event {
  runtime::Context* context = nullptr;
  runtime::Stream::Ticket ticket = 0;
  std::shared_ptr<const vulkan::Timestamp> timestamp;
};

void synchronize(c10::Device device) {
  runtime::refuse_during_capture("Waiting for the device");
  runtime::Context& context = runtime::context_for(resolved(device));
  const auto lock = runtime::lock_device(context.mutex);
  context.stream.check();
  context.wait_idle();
  context.raise_fault();
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(runtime::torch_devices().size());
  }

  c10::Device getDevice() const override { return current(); }
  void setDevice(c10::Device device) const override {
    if (device.index() >= deviceCount()) runtime::context_for(device);  // raises the cause
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return getStream(stream.device());
  }
  bool queryStream(const c10::Stream& stream) const override {
    Event now;
    void* event = &now;
    record(&event, stream, stream.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
    return queryEvent(event);
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream.device()); }
  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize({kType, index}); }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    runtime::refuse_during_capture("Recording an event");
    runtime::Context& context = runtime::context_for(stream.device());
    if (*handle == nullptr) *handle = new Event;
    Event& event = *static_cast<Event*>(*handle) = {.context = &context};
    const auto lock = runtime::lock_device(context.mutex);
    if (flag == c10::EventFlag::BACKEND_DEFAULT && context.info().features.timestamps) {
      const runtime::Stream::Op op(context.stream);
      event.timestamp = std::make_shared<vulkan::Timestamp>(context.device);
      context.queue.stamp(event.timestamp);
    }
    context.stream.flush();
    event.ticket = context.queue.submitted();
  }
  // One device's commands are in order already, and tensors reach another through the host.
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* handle) const override {
    const auto* event = static_cast<const Event*>(handle);
    if (event == nullptr) return true;
    const auto lock = runtime::lock_device(event->context->mutex);
    event->context->queue.retire_completed();
    return event->context->queue.retired() >= event->ticket;
  }
  void synchronizeEvent(void* handle) const override {
    const auto* event = static_cast<const Event*>(handle);
    if (event == nullptr) return;
    const auto lock = runtime::lock_device(event->context->mutex);
    event->context->stream.wait(event->ticket);
    event->context->raise_fault();
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    const auto* start = static_cast<const Event*>(first);
    const auto* end = static_cast<const Event*>(second);
    TORCH_CHECK(start->context == end->context, "elapsed_time: expected events of one device");
    TORCH_CHECK(start->timestamp && end->timestamp, "elapsed_time: ", start->context->info().name,
                " has no timestamps; time with torch.vulkan.synchronize() and the host's clock");
    synchronizeEvent(first);
    synchronizeEvent(second);
    return start->timestamp->microseconds_until(*end->timestamp) / 1000;
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    if (!runtime::in_forked_child()) delete static_cast<Event*>(event);
  }
};

}  // namespace

c10::Device current() {
  return {kType, current_index};
}

c10::Device resolved(std::optional<c10::Device> device) {
  return device && device->has_index() ? *device : current();
}

void register_guard() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);
}

}  // namespace gpuops::device
