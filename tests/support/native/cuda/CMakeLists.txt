# csrc/cuda compiled as C++ against the stand-ins in this folder. It needs the sanitized toolchain.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set_source_files_properties(emulator.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")
add_library(adderops_cuda_emulated MODULE EXCLUDE_FROM_ALL ${kernels} emulator.cpp faults.cpp far_samples.cpp)
target_include_directories(adderops_cuda_emulated PRIVATE .)
target_compile_options(adderops_cuda_emulated PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(adderops_cuda_emulated PRIVATE -march=native) # fmaf as an instruction
endif()
