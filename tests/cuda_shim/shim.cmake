# Defines ssd_cuda from the real .cu files, compiled for the CPU. SSD_EXT_ISA=cuda-shim then runs the ops through it.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/*.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(ssd_cuda STATIC ${kernel_sources} ${CMAKE_CURRENT_LIST_DIR}/scheduler.cpp)
target_include_directories(ssd_cuda PRIVATE csrc ${CMAKE_CURRENT_LIST_DIR})
target_compile_definitions(ssd_cuda PUBLIC SSD_WITH_CUDA_SHIM)
# The fibers switch stacks by hand, which a shadow stack would take for an attack.
target_compile_options(ssd_cuda PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas
                                        -Wno-missing-field-initializers)
