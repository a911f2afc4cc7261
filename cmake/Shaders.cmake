# Finds the Vulkan headers and glslc, compiles shaders/*.comp, and writes a source file that embeds
# the SPIR-V. Sets GPUOPS_VULKAN_HEADERS and GPUOPS_EMBEDDED_SHADERS.

find_program(GLSLC glslc HINTS $ENV{VULKAN_SDK}/bin $ENV{CONDA_PREFIX}/bin)
find_path(VULKAN_INCLUDE vulkan/vulkan.h HINTS $ENV{VULKAN_SDK}/include $ENV{CONDA_PREFIX}/include)
if(NOT GLSLC OR NOT VULKAN_INCLUDE)
  message(FATAL_ERROR
    "gpuops needs glslc and the Vulkan headers to build. Install the Vulkan SDK and set VULKAN_SDK, "
    "or `apt install glslc libvulkan-dev`, or `conda install -c conda-forge shaderc libvulkan-headers`.")
endif()

# A prefix may hold other libraries' headers too, so only Vulkan's go on the include path.
set(GPUOPS_VULKAN_HEADERS ${CMAKE_BINARY_DIR}/vulkan-headers)
file(MAKE_DIRECTORY ${GPUOPS_VULKAN_HEADERS} ${CMAKE_BINARY_DIR}/spirv)
foreach(folder vulkan vk_video)
  file(CREATE_LINK ${VULKAN_INCLUDE}/${folder} ${GPUOPS_VULKAN_HEADERS}/${folder} SYMBOLIC)
endforeach()

file(GLOB shaders CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/shaders/*.comp)
set(SPIRV_ARRAYS "")
set(SPIRV_LOOKUPS "")
set(spirv_files "")
foreach(shader ${shaders})
  get_filename_component(name ${shader} NAME_WE)
  set(output ${CMAKE_BINARY_DIR}/spirv/${name}.inc)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${GLSLC} -O --target-env=vulkan1.2 -Werror -mfmt=num -MD -MF ${output}.d ${shader} -o ${output}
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
