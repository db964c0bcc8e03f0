# The libraries of csrc beside the runner that serves them, all with the flags that builds.py chooses.
cmake_minimum_required(VERSION 3.24)
project(adderops_tests CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(ADDEROPS_CUDA OFF)
cmake_path(SET csrc NORMALIZE ${PROJECT_SOURCE_DIR}/../../../csrc)
add_subdirectory(${csrc} csrc)
# These kernels unroll through lambdas, and checking every captured reference would triple their build time.
file(GLOB unrolled ${csrc}/cpu/adder/narrow/*.cpp)
set_property(SOURCE ${unrolled} DIRECTORY ${csrc}/cpu PROPERTY COMPILE_OPTIONS
             -fno-sanitize=null,alignment,object-size,vptr -fno-sanitize-address-use-after-scope)
include_directories(${csrc})
add_compile_options(-Wall -Wextra)

find_package(Threads REQUIRED)
add_executable(runner runner.cpp allocations.cpp)
set_target_properties(runner PROPERTIES ENABLE_EXPORTS ON) # its operator new serves the libraries
target_link_libraries(runner PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_library(probe MODULE probe.cpp)
add_library(formula MODULE formula.cpp)
target_compile_options(formula PRIVATE -fopenmp-simd -fno-trapping-math)
add_subdirectory(cuda)
