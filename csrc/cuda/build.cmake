#Leaves in PRODUCT either libadderops_cuda.so, or libadderops_cuda.txt with the reason why it is missing.
cmake_minimum_required(VERSION 3.24)
include(${SETTINGS})
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

function(build)
  if(SKIP)
    set(reason "ADDEROPS_CUDA turned it off" PARENT_SCOPE)
    return()
  elseif(NOT NVCC)
    set(reason "nvcc was not found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${
  NVCC} --list-gpu-code OUTPUT_VARIABLE listed ERROR_VARIABLE listed)
  string(REGEX MATCHALL "sm_[0-9]+" supported "${listed}")
  list(TRANSFORM supported REPLACE "sm_" "")
  architecture_flag("${ARCH_LIST}" "${supported}" flags reason)
  if(reason)
    set(reason "${reason}" PARENT_SCOPE)
    return()
  endif()

  if(HOST_COMPILER)
    list(APPEND flags -ccbin ${HOST_COMPILER})
  endif()
  if(STRICT)
    list(APPEND flags -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  file(GLOB_RECURSE sources ${
  CMAKE_CURRENT_LIST_DIR}/*.cu)
  # The runtime is static and hidden, so that it cannot meet the version that torch loads.
  execute_process(
    COMMAND ${NVCC} -std=c++17 -O3 --threads 0 --shared --cudart static ${flags}
            -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra -Xlinker=--exclude-libs=ALL
            -I${CMAKE_CURRENT_LIST_DIR}/.. ${sources} -o ${PRODUCT}/libadderops_cuda.so
    RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE)
  if(NOT status EQUAL 0)
    string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" first_error "${log}")
    set(reason "${NVCC} failed (${status}): ${first_error}" PARENT_SCOPE)
  endif()
endfunction()

file(REMOVE_RECURSE ${PRODUCT})
file(MAKE_DIRECTORY ${PRODUCT})
set(reason "")
build()
if(reason)
  file(REMOVE ${PRODUCT}/libadderops_cuda.so)
  if(REQUIRED OR (STRICT AND NVCC AND NOT SKIP))
    message(FATAL_ERROR "The CUDA library cannot be built: ${reason}")
  endif()
  message(NOTICE "The CUDA library was not built: ${reason}")
  file(WRITE ${PRODUCT}/libadderops_cuda.txt "${reason}\n")
endif()
