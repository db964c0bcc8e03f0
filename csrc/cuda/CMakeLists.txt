# ADDEROPS_CUDA, as a CMake or an environment variable: false skips the CUDA library, and true requires it.
# Unset, the library is built if nvcc can, and otherwise a note of why not is installed in its place. That is
# why build.cmake drives nvcc: with CMake's own CUDA language, a failure would stop the CPU build too.
if(NOT DEFINED ADDEROPS_CUDA)
  set(ADDEROPS_CUDA "$ENV{ADDEROPS_CUDA}")
endif()

set(product ${CMAKE_CURRENT_BINARY_DIR}/product)
if(ADDEROPS_CUDA OR ADDEROPS_CUDA STREQUAL "")
  find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  set(skip OFF)
else()
  set(skip ON)
endif()
set(architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
set(host_compiler "$ENV{CUDAHOSTCXX}")
# Rewritten only when it changes, and then the library is built again.
file(CONFIGURE OUTPUT settings.cmake @ONLY CONTENT [=[
set(PRODUCT [[@product@]])
set(SKIP @skip@)
set(REQUIRED [[@ADDEROPS_CUDA@]])
set(NVCC [[@NVCC@]])
set(HOST_COMPILER [[@host_compiler@]])
set(ARCH_LIST [[@architectures@]])
set(STRICT [[@CMAKE_COMPILE_WARNING_AS_ERROR@]])
]=])

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cuh *.cmake)
# A failed build leaves no library, so the next one tries again.
add_custom_command(
  OUTPUT ${product}/libadderops_cuda.so
  COMMAND ${CMAKE_COMMAND} -DSETTINGS=${CMAKE_CURRENT_BINARY_DIR}/settings.cmake -P ${CMAKE_CURRENT_SOURCE_DIR}/build.cmake
  DEPENDS ${sources} ../adderops.h ${CMAKE_CURRENT_BINARY_DIR}/settings.cmake
  VERBATIM)
add_custom_target(adderops_cuda ALL DEPENDS ${product}/libadderops_cuda.so)

# Either file may be left from an earlier install.
install(CODE [[file(REMOVE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/libadderops_cuda.so"
                           "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/libadderops_cuda.txt")]] COMPONENT cuda)
install(DIRECTORY ${product}/ DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT cuda)
