cmake_minimum_required(VERSION 3.22)
project(run_module LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
set(GPUOPS_ROOT "" CACHE PATH "The folder that holds libgpuops.so")
find_library(TORCH_C10 c10 PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH REQUIRED)
find_library(GPUOPS gpuops PATHS ${GPUOPS_ROOT} NO_DEFAULT_PATH REQUIRED)

add_executable(run_module main.cpp)
target_compile_features(run_module PRIVATE cxx_std_20)
target_include_directories(run_module SYSTEM PRIVATE ${TORCH_ROOT}/include)
# The ops register themselves on loading. No symbol of theirs is named, so a linker may drop them.
target_link_options(run_module PRIVATE LINKER:--no-as-needed)
target_link_libraries(run_module PRIVATE ${GPUOPS} ${TORCH_CPU} ${TORCH_C10})
