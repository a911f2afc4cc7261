#ifndef GPUOPS_SHADERS_FAULT_GLSL
#define GPUOPS_SHADERS_FAULT_GLSL
// Tells the host of an index that is out of range. Any one of several may win.
void raise_fault(Address slot, int64_t index, uint limit) {
  Fault(slot).index = index;
  Fault(slot).limit = int64_t(limit);
  Fault(slot).raised = 1;
}
#endif
