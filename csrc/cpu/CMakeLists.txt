# One library per instruction set: in a shared one the linker could keep the AVX-512 copy of an inline
# function and hand it to the baseline code.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

function(add_cpu_library name)
  add_library(adderops_cpu_${name} MODULE ${sources})
  target_compile_options(adderops_cpu_${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast
                                                      -fno-math-errno ${ARGN})
  install(TARGETS adderops_cpu_${name} DESTINATION .)
endfunction()

add_cpu_library(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_library(avx2 -mavx2 -mfma)
  add_cpu_library(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
endif()
