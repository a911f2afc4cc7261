# Finds the Vulkan headers and glslc, compiles the shaders, and writes a source file that embeds
# the SPIR-V. Sets GPUOPS_VULKAN_HEADERS and GPUOPS_EMBEDDED_SHADERS.

# Not cached, so that a kept build folder follows a change of toolchain.
find_program(GLSLC glslc HINTS $ENV{VULKAN_SDK}/bin $ENV{CONDA_PREFIX}/bin NO_CACHE)
find_path(VULKAN_INCLUDE vulkan/vulkan.h HINTS $ENV{VULKAN_SDK}/include $ENV{CONDA_PREFIX}/include
          NO_CACHE)
if(NOT GLSLC OR NOT VULKAN_INCLUDE)
  message(FATAL_ERROR
    "gpuops needs glslc and the Vulkan headers to build. Install the Vulkan SDK and set VULKAN_SDK, "
    "or `apt install glslc libvulkan-dev`, or `conda install -c conda-forge shaderc libvulkan-headers`.")
endif()

# scripts/wheel sets it: those who install a wheel cannot build what it lacks.
function(refuse_a_partial_wheel cause)
  if(DEFINED ENV{GPUOPS_EVERY_KERNEL})
    message(FATAL_ERROR
      "${cause}, which a wheel must hold. Set VULKAN_SDK to an SDK from 1.4.311 on, or put "
      "micromamba, mamba or conda on the PATH and run `GPUOPS_TOOLCHAIN=conda make wheel`.")
  endif()
endfunction()

# A prefix may hold other libraries' headers too, so only Vulkan's go on the include path. Copies
# are dated when they change; through a link, another toolchain's older headers would seem built.
set(GPUOPS_VULKAN_HEADERS ${CMAKE_BINARY_DIR}/vulkan-include)
file(GLOB headers RELATIVE ${VULKAN_INCLUDE} ${VULKAN_INCLUDE}/vulkan/*.h ${VULKAN_INCLUDE}/vk_video/*.h)
foreach(header ${headers})
  configure_file(${VULKAN_INCLUDE}/${header} ${GPUOPS_VULKAN_HEADERS}/${header} COPYONLY)
endforeach()

set(shaders ${PROJECT_SOURCE_DIR}/shaders)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${shaders} ${shaders}/*/*.comp)
set(unlisted ${sources})
set(spirv ${CMAKE_BINARY_DIR}/spirv)

macro(need name)
  cmake_parse_arguments(${name} "" "" "EXTENSIONS;FLAGS" ${ARGN})
  list(TRANSFORM ${name}_EXTENSIONS PREPEND "#extension ")
  list(TRANSFORM ${name}_EXTENSIONS APPEND " : require\n")
  string(JOIN "" ${name}_lines ${${name}_EXTENSIONS})
  file(WRITE ${spirv}/probe.comp "#version 460\n${${name}_lines}void main() {}\n")
  execute_process(COMMAND ${GLSLC} --target-env=vulkan1.3 ${spirv}/probe.comp -o ${spirv}/probe.spv
                  RESULT_VARIABLE ${name}_missing ERROR_QUIET)
  if(${name}_missing)
    refuse_a_partial_wheel("${GLSLC} is too old for the ${name} kernels")
    message(STATUS "glslc cannot build ${name} kernels: portable ones will stand in")
    string(APPEND UNBUILT_NEEDS "  if (need == \"${name}\") return false;\n")
  endif()
endmacro()

macro(variant shader variant)
  set(source ${sources})
  list(FILTER source INCLUDE REGEX "/${shader}.comp$")
  list(REMOVE_ITEM unlisted ${source})
  string(JOIN _ name ${shader} ${variant})
  set(prelude "#version 460\n")
  set(flags -O --target-env=vulkan1.2 -I${shaders} -DTHIS_SHADER_TAKES=${shader}_takes)
  set(missing 0)
  foreach(need ${ARGN})
    string(APPEND prelude "${${need}_lines}")
    list(APPEND flags ${${need}_FLAGS})
    math(EXPR missing "${missing} + ${${need}_missing}")
  endforeach()
  if(NOT missing)
    file(CONFIGURE OUTPUT ${spirv}/${name}.comp CONTENT "${prelude}#include \"${source}\"\n")
    add_custom_command(
      OUTPUT ${spirv}/${name}.inc
      COMMAND ${GLSLC} ${flags} -Werror -mfmt=num -MD -MF ${spirv}/${name}.d ${spirv}/${name}.comp
              -o ${spirv}/${name}.inc
      DEPENDS ${spirv}/${name}.comp
      DEPFILE ${spirv}/${name}.d
      COMMENT "Compiling shader ${name}")
    list(APPEND spirv_files ${spirv}/${name}.inc)
    string(APPEND SPIRV_ARRAYS "const uint32_t ${name}[] = {\n#include \"spirv/${name}.inc\"\n};\n")
    string(APPEND SPIRV_ENTRIES "      {\"${name}\", ${name}},\n")
  endif()
endmacro()

include(${shaders}/variants.cmake)
file(STRINGS ${VULKAN_INCLUDE}/vulkan/vulkan_core.h knows_matrices REGEX "define VK_KHR_shader_bfloat16 ")
if(NOT knows_matrices)
  refuse_a_partial_wheel("The headers in ${VULKAN_INCLUDE} are too old for the matrix kernels")
endif()
foreach(path ${unlisted})
  get_filename_component(plain ${path} NAME_WE)
  variant(${plain} "")
endforeach()

set(GPUOPS_EMBEDDED_SHADERS ${CMAKE_BINARY_DIR}/embedded_shaders.cpp)
configure_file(${CMAKE_CURRENT_LIST_DIR}/embedded_shaders.cpp.in ${GPUOPS_EMBEDDED_SHADERS} @ONLY)
set_source_files_properties(${GPUOPS_EMBEDDED_SHADERS} PROPERTIES OBJECT_DEPENDS "${spirv_files}")
