#include "python/lifetime.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>
#include <thread>

#include "runtime/devices.h"
#include "runtime/interrupt.h"

namespace gpuops::python {
namespace {

namespace py = pybind11;

// Looked up at import and never released, since an op may ask at any time.
struct {
  unsigned long main_thread = 0;
  py::handle get_handler;
  py::handle default_handler;
} interrupts;

bool is_main_thread() {
  return PyThread_get_thread_ident() == interrupts.main_thread;
}

// Whether this is a daemon thread, which can never have the GIL again.
bool is_outliving_python() {
  return Py_IsInitialized() == 0 && !is_main_thread();
}

// It may take the GIL under a device's lock, which nothing awaits with the GIL. It runs no Python
// code, which could call an op in the middle of this one: a custom handler waits for the op's end.
void raise_if_interrupted() {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point next_look;  // a busy Python thread is slow to yield the GIL
  if (is_outliving_python()) throw std::runtime_error("gpuops: Python is exiting");
  if (!is_main_thread() || Clock::now() < next_look) return;
  const py::gil_scoped_acquire gil;
  next_look = Clock::now() + std::chrono::milliseconds(50);
  if (interrupts.get_handler(SIGINT).is(interrupts.default_handler) && PyOS_InterruptOccurred()) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

// Whether daemon threads were still using a device after Python began to exit.
std::atomic<bool> was_contended_at_exit = false;

// torch calls some of the device's functions with the GIL.
void lock_without_gil(std::recursive_mutex& mutex) {
  std::optional<py::gil_scoped_release> without_gil;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) without_gil.emplace();
  mutex.lock();
  if (Py_IsInitialized() == 0) was_contended_at_exit = true;
}

// Before 3.14, Python ends a daemon thread that asks for the GIL by unwinding its stack. torch asks
// in a destructor as an op returns, which makes that an abort. The thread sleeps instead.
void park_daemon_threads() {
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (is_outliving_python()) std::this_thread::sleep_for(std::chrono::hours(1));
    earlier();
  });
}

// A driver that unloads with work in flight may crash.
void close_devices() {
  try {
    runtime::close_devices();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device has no work
  }
  // The last such thread is on its way through torch, whose statics are destroyed next. Nothing
  // tells when it has stopped at the GIL or at a device's lock.
  if (was_contended_at_exit) std::this_thread::sleep_for(std::chrono::milliseconds(250));
}

}  // namespace

void stop_ops_on_interrupt() {
  const py::module_ signal = py::module_::import("_signal");  // `signal` wraps it in Python code
  interrupts = {
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>(),
      py::object(signal.attr("getsignal")).release(),
      py::object(signal.attr("default_int_handler")).release()};
  runtime::set_interrupt_check(&raise_if_interrupted);
  runtime::set_lock_wait(&lock_without_gil);
}

void prepare_for_exit() {
  py::module_::import("atexit").attr("register")(py::cpp_function(&park_daemon_threads));
  Py_AtExit(&close_devices);
}

}  // namespace gpuops::python
