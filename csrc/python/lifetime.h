// What becomes of a running op on Ctrl-C, and when the interpreter exits.
#pragma once

namespace gpuops::python {

void stop_ops_on_interrupt();
void prepare_for_exit();

}  // namespace gpuops::python
