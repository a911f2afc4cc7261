// gpuops._C: devices, statistics and profiles. Anything that takes a tensor is a torch op instead.
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "device/device.h"
#include "device/missing.h"
#include "ops/generated/op.h"
#include "python/lifetime.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interop.h"
#include "vulkan/counters.h"
#include "vulkan/device/instance.h"
#include "vulkan/queue/profiler.h"
#include "vulkan/settings.h"

namespace gpuops {
namespace {

namespace py = pybind11;
using namespace pybind11::literals;
using vulkan::counters;

py::dict describe(vulkan::DeviceInfo info) {
  py::list features;
  for (const auto& [name, present] : info.features.by_name()) {
    if (*present) features.append(name);
  }
  return py::dict("index"_a = info.index, "name"_a = info.name, "kind"_a = to_string(info.kind),
                  "driver"_a = info.driver, "api_version"_a = info.api_version,
                  "memory_bytes"_a = info.memory_bytes, "subgroup_size"_a = info.subgroup_size,
                  "features"_a = py::tuple(features),
                  "missing"_a = py::tuple(py::cast(info.missing)));
}

py::list devices() {
  const auto infos = [] {
    const py::gil_scoped_release without_gil;  // the first call loads the drivers
    return runtime::devices();
  }();
  py::list all;
  for (const auto& info : infos) all.append(describe(info));
  return all;
}

py::dict stats() {
  return py::dict(
      "dispatches"_a = counters.dispatches.load(), "submissions"_a = counters.submissions.load(),
      "pipelines"_a = counters.pipelines.load(), "bytes_staged"_a = counters.bytes_staged.load(),
      "bytes_allocated"_a = counters.allocated.current(),
      "peak_bytes_allocated"_a = counters.allocated.peak(),
      "bytes_reserved"_a = counters.reserved.current(),
      "peak_bytes_reserved"_a = counters.reserved.peak(),
      "bytes_imported"_a = counters.imported.current());
}

py::list stop_profile(size_t mark) {
  py::list kernels;
  for (const auto& kernel : vulkan::stop_profile(mark)) {
    kernels.append(py::make_tuple(kernel.name, kernel.gpu_us, kernel.threads, kernel.groups));
  }
  return kernels;
}

void translate_torch_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(translate_torch_errors);
  python::stop_ops_on_interrupt();
  python::prepare_for_exit();
  // Ops hold their device's lock without the GIL, so nothing may wait for that lock with it.
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.attr("cuda_built") = interop::cuda::built();
  module.def("devices", &devices);
  module.def("current_device", [] { return runtime::device_info(c10::kCPU).index; }, without_gil);
  module.def("set_device", &runtime::set_device, without_gil);
  module.def("synchronize", &runtime::synchronize, without_gil);
  module.def("wait_idle", &runtime::wait_idle, without_gil);
  module.def("empty_cache", &runtime::empty_cache, without_gil);
  module.def("register_device", &device::register_device);
  module.def("explain_missing_device", &device::explain_missing_device);
  module.def("torch_devices", &runtime::torch_devices, without_gil);
  module.def(
      "largest_allocation",
      [](c10::DeviceIndex index) {
        return runtime::device_info(c10::Device(device::kType, index)).max_allocation_bytes;
      },
      without_gil);
  module.def("memory_fraction", &device::memory_fraction, without_gil);
  module.def("set_memory_fraction", &device::set_memory_fraction, without_gil);
  module.def("in_forked_child", &runtime::in_forked_child);
  module.def("fallbacks", &device::fallbacks);
  py::class_<runtime::Graph, std::shared_ptr<runtime::Graph>>(module, "Graph")
      .def(py::init([](c10::DeviceIndex index, bool watches_host) {
        const py::gil_scoped_release opening_the_device;
        return std::make_shared<runtime::Graph>(c10::Device(device::kType, index), watches_host);
      }))
      .def("end_capture", &runtime::Graph::end_capture, without_gil)
      .def("replay", &runtime::Graph::replay, without_gil)
      .def("rehearse", &runtime::Graph::rehearse, without_gil)
      .def("owns", &runtime::Graph::owns);
  module.def("is_capturing", [] { return runtime::Graph::capturing() != nullptr; });
  module.def("shaders", [] {
    py::list names;
    for (const auto& shader : vulkan::embedded_spirv()) names.append(shader.first);
    return names;
  });
  module.def("add_generated", &ops::generated::add);
  module.def("feature_names", [] {
    py::list names;
    for (vulkan::Features none; const auto& feature : none.by_name()) names.append(feature.first);
    return names;
  });
  module.def("stats", &stats);
  module.def("keep_forever", [](py::handle value) { value.inc_ref(); });
  module.def("reset_peak_stats", [] {
    counters.allocated.reset_peak();
    counters.reserved.reset_peak();
  });
  module.def("start_profile", &vulkan::start_profile);
  module.def("stop_profile", &stop_profile);
  module.def("set_tuning", &vulkan::set_tuning);
  module.def("take_validation_messages", &vulkan::take_validation_messages);
  module.def("provoke_validation", &runtime::provoke_validation, without_gil);
}

}  // namespace gpuops
