# Finds the Vulkan headers and glslc, compiles shaders/*.comp, and writes a source file that embeds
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

# A prefix may hold other libraries' headers too, so only Vulkan's go on the include path. Copies
# are dated when they change; through a link, another toolchain's older headers would seem built.
set(GPUOPS_VULKAN_HEADERS ${CMAKE_BINARY_DIR}/vulkan-include)
file(GLOB headers RELATIVE ${VULKAN_INCLUDE} ${VULKAN_INCLUDE}/vulkan/*.h ${VULKAN_INCLUDE}/vk_video/*.h)
foreach(header ${headers})
  configure_file(${VULKAN_INCLUDE}/${header} ${GPUOPS_VULKAN_HEADERS}/${header} COPYONLY)
endforeach()

file(GLOB shaders CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/shaders/*/*.comp)
# shaders/optional/NAME needs an extension for each of these words in NAME, which an older glslc lacks.
set(khr_extension GL_KHR_cooperative_matrix)
set(nv2_extension GL_NV_cooperative_matrix2)
set(bfloat16_extension GL_EXT_bfloat16)
file(GLOB optional_shaders CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/shaders/*/optional/*.comp)
foreach(word khr nv2 bfloat16)
  set(probe ${CMAKE_BINARY_DIR}/spirv/probe_${word}.comp)
  file(WRITE ${probe} "#version 460\n#extension ${${word}_extension} : require\nvoid main() {}\n")
  execute_process(COMMAND ${GLSLC} --target-env=vulkan1.3 ${probe} -o ${probe}.spv
                  RESULT_VARIABLE unsupported ERROR_QUIET)
  if(unsupported)
    message(STATUS "glslc lacks ${${word}_extension}: portable kernels will stand in")
    list(FILTER optional_shaders EXCLUDE REGEX "_${word}[^/]*$")
  endif()
endforeach()

set(SPIRV_ARRAYS "")
set(SPIRV_LOOKUPS "")
set(spirv_files "")
foreach(shader ${shaders} ${optional_shaders})
  get_filename_component(name ${shader} NAME_WE)
  set(output ${CMAKE_BINARY_DIR}/spirv/${name}.inc)
  set(flags -O --target-env=vulkan1.2)
  if(name MATCHES _nv2)
    set(flags --target-env=vulkan1.3)
  elseif(shader IN_LIST optional_shaders)
    # The optimizer trails the extensions, and the driver optimizes anyway.
    set(flags --target-env=vulkan1.2)
  endif()
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${GLSLC} ${flags} -Werror -mfmt=num -MD -MF ${output}.d ${shader} -o ${output}
    DEPENDS ${shader}
    DEPFILE ${output}.d
    COMMENT "Compiling shader ${name}")
  list(APPEND spirv_files ${output})
  string(APPEND SPIRV_ARRAYS "const uint32_t ${name}[] = {\n#include \"${output}\"\n};\n")
  string(APPEND SPIRV_LOOKUPS "  if (shader == \"${name}\") return ${name};\n")
endforeach()

set(GPUOPS_EMBEDDED_SHADERS ${CMAKE_BINARY_DIR}/embedded_shaders.cpp)
configure_file(${CMAKE_CURRENT_LIST_DIR}/embedded_shaders.cpp.in ${GPUOPS_EMBEDDED_SHADERS} @ONLY)
set_source_files_properties(${GPUOPS_EMBEDDED_SHADERS} PROPERTIES OBJECT_DEPENDS "${spirv_files}")
