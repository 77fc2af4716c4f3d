# Makes ssd_cuda hold PTX alone, and links it with the runner in place of the CUDA runtime.
file(GLOB runner_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
add_library(ptx_runner STATIC ${runner_sources})
target_include_directories(ptx_runner PUBLIC csrc tests)
target_include_directories(ptx_runner SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(ptx_runner PUBLIC SSD_WITH_PTX_RUNNER)
# It runs where it is built, and wide vectors make it several times as fast. Idle lanes hold junk on purpose.
target_compile_options(ptx_runner PRIVATE -march=native -fno-strict-aliasing -fno-trapping-math -Wno-maybe-uninitialized)
# Our stand-ins must win over a real CUDA runtime that torch has loaded.
target_link_options(ptx_runner INTERFACE -Wl,-Bsymbolic-functions)

list(GET CMAKE_CUDA_ARCHITECTURES 0 architecture)
set_target_properties(ssd_cuda PROPERTIES CUDA_ARCHITECTURES ${architecture}-virtual CUDA_RUNTIME_LIBRARY None)
target_compile_options(ssd_cuda PRIVATE -lineinfo --no-compress)
target_link_libraries(ssd_cuda PUBLIC ptx_runner)
