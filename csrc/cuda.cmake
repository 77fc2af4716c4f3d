# Defines the library ssd_cuda, if SSD_EXT_CUDA allows it and a toolkit here can compile it.

option(SSD_EXT_PTX_RUNNER "For tests: run the compiled CUDA kernels on the CPU" OFF)
string(TOUPPER "${SSD_EXT_CUDA}" cuda_wanted)
if(SSD_EXT_PTX_RUNNER)
  set(cuda_wanted ON)
endif()
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "SSD_EXT_CUDA is '${SSD_EXT_CUDA}', but must be AUTO, ON or OFF")
elseif(NOT cuda_wanted)
  return()
endif()

macro(do_without_cuda level reason)
  if(NOT cuda_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "SSD_EXT_CUDA is ON, but ${reason}")
  endif()
  message(${level} "Building ssd_ext for the CPU only: ${reason}")
  return()
endmacro()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT nvcc)
  do_without_cuda(STATUS "no nvcc is in CUDA_HOME, on PATH or in /usr/local/cuda")
endif()

# Anything looser would change IoU's last bit. These follow the user's CUDAFLAGS, and so override them.
set(cuda_flags --fmad=false --prec-div=true --prec-sqrt=true --ftz=false)

# enable_language cannot fail softly, so first try a real kernel. That finds a toolkit that is too old, lacks its
# headers, or rejects the host compiler.
set(host_compiler "$ENV{CUDAHOSTCXX}")
if(NOT host_compiler)
  set(host_compiler "${CMAKE_CUDA_HOST_COMPILER}")
endif()
list(TRANSFORM host_compiler PREPEND -ccbin=)
separate_arguments(user_flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
execute_process(
  COMMAND "${nvcc}" ${host_compiler} ${user_flags} ${cuda_flags} -std=c++17 -arch=sm_80 [[-DSSD_WITH_CUDA=""]]
          -Xcompiler=-fPIC -shared "-I${CMAKE_CURRENT_LIST_DIR}"
          "${CMAKE_CURRENT_LIST_DIR}/ops/box_iou.cu" -o "${CMAKE_BINARY_DIR}/cuda_probe.so"
  RESULT_VARIABLE failure OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
if(failure)
  string(SUBSTRING "${failure}: ${complaint}" 0 1000 complaint)
  do_without_cuda(WARNING "${nvcc} cannot compile the kernels, which need CUDA 12 or later.\n${complaint}")
endif()

if(CMAKE_CUDA_ARCHITECTURES OR NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(default_architectures FALSE)
else()
  set(default_architectures TRUE)
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own checks, and for the runner
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}")
enable_language(CUDA)
string(REGEX REPLACE "-+use_fast_math" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")  # no flag undoes its exp and log

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/ops/*.cu csrc/cuda/*.cu)
add_library(ssd_cuda STATIC ${cuda_sources})
target_include_directories(ssd_cuda PRIVATE csrc)
set_target_properties(ssd_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)

if(SSD_EXT_PTX_RUNNER)
  include(tests/ptx_runner/runner.cmake)
  set(architectures "the PTX runner")
elseif(default_architectures)
  # Machine code for each generation, since a driver older than the toolkit cannot compile PTX. It also runs on
  # its generation's later cards (sm_80 on 86 and 89). Ampere and all later ones share a PTX, which shortens the build.
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "sm_[0-9]+" supported "${supported}")
  set(architectures)
  foreach(architecture sm_80 sm_90 sm_100 sm_120)
    if(architecture IN_LIST supported)
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  list(APPEND architectures compute_80)
  list(JOIN architectures , code)
  list(APPEND cuda_flags "--generate-code=arch=compute_80,code=[${code}]")
  if(sm_75 IN_LIST supported)
    list(PREPEND architectures sm_75)
    list(APPEND cuda_flags --generate-code=arch=compute_75,code=sm_75)
  endif()
  set_target_properties(ssd_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
else()
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
endif()

list(JOIN architectures " " architectures)
set(cuda_build "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
message(STATUS "Building ssd_ext with ${cuda_build}")
target_compile_options(ssd_cuda PRIVATE ${cuda_flags})
target_compile_definitions(ssd_cuda PUBLIC SSD_WITH_CUDA="${cuda_build}")
