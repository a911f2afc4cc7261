// Lists everything that some Python objects hold. In Python, this takes as long as several
// decoding steps. See python/gpuops/hf/_model_state.py.
#pragma once

#include <pybind11/pybind11.h>

namespace gpuops::python {

// Walks through containers, and through the attributes of instances of `holder_types` whose names
// are not `ignored`. Returns a flat description, the holders, and the instances of `leaf_type`.
// The description refers to no container, holder or leaf.
pybind11::tuple flatten_attributes(pybind11::handle root, const pybind11::tuple& holder_types,
                                   const pybind11::type& leaf_type, const pybind11::set& ignored);

}  // namespace gpuops::python
