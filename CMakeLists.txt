# setup.py drives this. By hand, pass TORCH_ROOT, and Python_EXECUTABLE and pybind11_DIR for the
# Python module.
cmake_minimum_required(VERSION 3.22)
project(gpuops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(MSVC)
  add_compile_options(/W3 /utf-8 /bigobj /Zc:preprocessor /Zc:__cplusplus)
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX)
endif()
if(APPLE)
  set(own_folder @loader_path)
else()
  set(own_folder $ORIGIN)
endif()

set(TORCH_ROOT "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
set(TORCH_CXX11_ABI 1 CACHE STRING "The _GLIBCXX_USE_CXX11_ABI that LibTorch was built with")
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

# With these settings, objects are shared between build folders and between copies of the source.
find_program(CCACHE ccache NO_CACHE)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

include(cmake/Shaders.cmake)

# This part knows nothing of torch.
file(GLOB_RECURSE vulkan_sources CONFIGURE_DEPENDS csrc/vulkan/*.cpp)
add_library(gpuops_vulkan OBJECT ${vulkan_sources} ${GPUOPS_EMBEDDED_SHADERS})
target_include_directories(gpuops_vulkan PUBLIC csrc .)
target_include_directories(gpuops_vulkan SYSTEM PUBLIC ${GPUOPS_VULKAN_HEADERS})
target_link_libraries(gpuops_vulkan PUBLIC ${CMAKE_DL_LIBS})

# find_package(Torch) would demand a CUDA toolkit from CUDA builds of torch.
find_library(TORCH_C10 c10 PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)

# Only the header is needed: the driver is opened at run time. NVIDIA's wheels lie beside torch.
file(GLOB cuda_wheels ${TORCH_ROOT}/../nvidia/cu*/include)
find_path(CUDA_HEADERS cuda.h HINTS ${cuda_wheels} $ENV{CUDA_HOME}/include /usr/local/cuda/include)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/interop/cuda/*.cpp)
# Memory is shared with CUDA by file descriptor.
if(CUDA_HEADERS AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(FILTER cuda_sources EXCLUDE REGEX "absent.cpp$")
else()
  message(STATUS "No cuda.h, or not Linux: this build will not take CUDA tensors")
  list(FILTER cuda_sources INCLUDE REGEX "absent.cpp$")
endif()

file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/device/*.cpp csrc/ops/*.cpp)
file(GLOB host_sources CONFIGURE_DEPENDS csrc/interop/*.cpp)
add_library(gpuops SHARED ${op_sources} ${host_sources} ${cuda_sources})
target_include_directories(gpuops SYSTEM PUBLIC ${TORCH_ROOT}/include)
if(CUDA_HEADERS)
  target_include_directories(gpuops SYSTEM PRIVATE ${CUDA_HEADERS})
endif()
# Parsing these is most of the time that a file takes.
target_precompile_headers(gpuops PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>
                          <torch/library.h>)
target_link_libraries(gpuops PUBLIC gpuops_vulkan ${TORCH_C10} ${TORCH_CPU})
set_target_properties(gpuops PROPERTIES PREFIX lib INSTALL_RPATH ${own_folder}/../torch/lib)
if(WIN32)
  target_compile_definitions(gpuops_vulkan PRIVATE GPUOPS_BUILDS_LIBRARY)
  target_compile_definitions(gpuops PRIVATE GPUOPS_BUILDS_LIBRARY)
endif()
install(TARGETS gpuops LIBRARY DESTINATION . RUNTIME DESTINATION . ARCHIVE DESTINATION .)

if(pybind11_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB module_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${module_sources})
  target_link_libraries(_C PRIVATE gpuops)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "${own_folder};${own_folder}/../torch/lib")
  install(TARGETS _C LIBRARY DESTINATION .)
  # What the kernels that torch.compile writes may include.
  foreach(folder common elementwise generated random reduce)
    install(DIRECTORY shaders/${folder} DESTINATION shaders PATTERN *.comp EXCLUDE)
  endforeach()
endif()
