# The CUDA sources as host libraries. Loading one replaces the CPU kernels.
set_source_files_properties(${CUDA_KERNELS} PROPERTIES LANGUAGE CXX)

add_library(host_runtime OBJECT grid.cpp stream.cpp ${PROJECT_SOURCE_DIR}/csrc/core/library.cpp)
target_include_directories(host_runtime BEFORE PRIVATE .)
target_compile_definitions(host_runtime PRIVATE ${STABLE_ABI} REGIONOPS_CUDA REGIONOPS_DISPATCH_KEY="CPU")
target_compile_options(host_runtime PRIVATE $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)
target_link_libraries(host_runtime PRIVATE common)

function(add_cuda_on_host name)
  add_library(${name} SHARED ${CUDA_KERNELS})
  target_include_directories(${name} BEFORE PRIVATE .)
  target_compile_options(${name} PRIVATE -g1 -Wno-unknown-pragmas -fno-strict-aliasing ${ARGN})
  target_precompile_headers(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc/cuda/channels.h)
  target_link_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE common host_runtime cuda_operators core ${TORCH_CPU})
endfunction()

add_cuda_on_host(cuda_on_host_address -Og -fsanitize=address -fsanitize=alignment -fno-sanitize-recover=all)
add_cuda_on_host(cuda_on_host_thread -Og -fsanitize=thread)
