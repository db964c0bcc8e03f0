cmake_minimum_required(VERSION 3.24)
project(adderops NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "adderops needs a C++20 compiler (GCC 12+ or Clang 14+) and found none. Install one, "
                      "or set ADDEROPS_NATIVE=0 to build without the native libraries.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(.)

add_subdirectory(cpu)
add_subdirectory(cuda)
