cmake_minimum_required(VERSION 3.24)
project(ssd_ext LANGUAGES CXX)

set(SSD_EXT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if a toolkit is found), ON or OFF")
option(SSD_EXT_SANITIZE "For tests: build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "ssd_ext needs GCC or Clang, and found ${CMAKE_CXX_COMPILER_ID}. On Windows, use WSL.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
if(NOT APPLE)  # there, a second OpenMP runtime beside torch's own aborts the process
  find_package(OpenMP COMPONENTS CXX)
endif()

# DLPack's header comes with the small build dependency apache-tvm-ffi. Torch has a copy too, which serves a build
# without isolation. Neither package is imported or linked.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.util import find_spec
print(*(spec.submodule_search_locations[0] for spec in map(find_spec, ["tvm_ffi", "torch"]) if spec), sep=";", end="")]]
  OUTPUT_VARIABLE packages_with_dlpack)
if(NOT SSD_EXT_DLPACK_HEADER)
  find_file(SSD_EXT_DLPACK_HEADER dlpack.h PATHS ${packages_with_dlpack} PATH_SUFFIXES include/dlpack include/ATen
            NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
endif()
if(NOT SSD_EXT_DLPACK_HEADER)
  message(FATAL_ERROR "ssd_ext needs dlpack.h: install torch or apache-tvm-ffi beside ${Python_EXECUTABLE}")
endif()

# Fused multiply-add would change IoU's last bit from one instruction set to the next.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>")
if(SSD_EXT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O1;-g1;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

# NO_EXTRAS: link-time optimisation would mix the instruction sets.
pybind11_add_module(_ssd_ext NO_EXTRAS csrc/binding/module.cpp)
target_include_directories(_ssd_ext PRIVATE csrc)
target_compile_definitions(_ssd_ext PRIVATE SSD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
                                            SSD_DLPACK_HEADER="${SSD_EXT_DLPACK_HEADER}"
                                            SSD_WITH_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)

file(GLOB op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)

# Compiles the CPU kernels into the namespace `name`, with the compiler flags that follow it.
function(add_instruction_set name)
  add_library(ssd_${name} STATIC ${op_sources} ${cpu_sources})
  set_target_properties(ssd_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(ssd_${name} PRIVATE csrc)
  target_compile_definitions(ssd_${name} PRIVATE SSD_ISA=${name})
  target_compile_options(ssd_${name} PRIVATE -Wno-psabi ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Interleaves independent chains of vector arithmetic, which GCC does not do on x86 unasked.
    target_compile_options(ssd_${name} PRIVATE -fschedule-insns -fsched-pressure)
    # GCC 12 takes its own AVX-512 intrinsics for reads of uninitialised memory.
    target_compile_options(ssd_${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(ssd_${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_ssd_ext PRIVATE ssd_${name})
endfunction()

include(csrc/cuda.cmake)
if(TARGET ssd_cuda)
  target_link_libraries(_ssd_ext PRIVATE ssd_cuda)
endif()

# Narrowest first: of the standard library's inline functions the linker keeps the first copy, which must run anywhere.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
  add_instruction_set(baseline -msse4.2)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_ssd_ext PRIVATE SSD_WITH_X86)
else()
  add_instruction_set(baseline)
endif()

# Beside the package, not inside it, so that Python started in the checkout finds it too.
install(TARGETS _ssd_ext LIBRARY DESTINATION .)
