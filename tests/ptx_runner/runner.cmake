# Makes ssd_cuda hold PTX alone, and links it with the runner in place of the CUDA runtime.
file(GLOB runner_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
add_library(ptx_runner STATIC ${runner_sources})
target_include_directories(ptx_runner PUBLIC csrc tests)
target_include_directories(ptx_runner SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(ptx_runner PUBLIC SSD_WITH_PTX_RUNNER)
# It runs where it is built, and wide vectors make it several times as fast. Idle lanes hold junk on purpose.
target_compile_options(ptx_runner PRIVATE -march=native -fno-strict-aliasing -fno-trapping-math)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC would turn a loop over the lanes into a slower memcpy.
  target_compile_options(ptx_runner PRIVATE -fno-tree-loop-distribute-patterns -Wno-maybe-uninitialized)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(ptx_runner PRIVATE -mprefer-vector-width=512)
endif()
# Our stand-ins must win over a real CUDA runtime that torch has loaded.
target_link_options(ptx_runner INTERFACE -Wl,-Bsymbolic-functions)

add_library(ptx_specimens MODULE ${CMAKE_CURRENT_LIST_DIR}/specimens.cu)
set_target_properties(ptx_specimens PROPERTIES PREFIX "" CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_compile_definitions(ptx_specimens PRIVATE SSD_WITH_CUDA="")
install(TARGETS ptx_specimens LIBRARY DESTINATION .)

list(GET CMAKE_CUDA_ARCHITECTURES 0 architecture)
foreach(target ssd_cuda ptx_specimens)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES ${architecture}-virtual CUDA_RUNTIME_LIBRARY None)
  target_compile_options(${target} PRIVATE -lineinfo --no-compress)
  target_link_libraries(${target} PUBLIC ptx_runner)
endforeach()
