# What the tests need besides the installed package. The libraries replace its CPU kernels when loaded.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
find_library(TORCH_C10 c10 HINTS ${TORCH_HINTS} PATH_SUFFIXES lib REQUIRED NO_CACHE)
cmake_path(GET TORCH_CPU PARENT_PATH TORCH_LIBRARIES)

add_subdirectory(cuda_on_host)

# One instruction set is instrumented, and comes first so that its inline functions are the ones kept.
set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
if(REGIONOPS_FUZZ)
  list(APPEND SANITIZERS -fsanitize=fuzzer-no-link)
endif()
set(SANITIZED_SET baseline)
if(avx2 IN_LIST INSTRUCTION_SETS)
  set(SANITIZED_SET avx2)
endif()
list(REMOVE_ITEM INSTRUCTION_SETS ${SANITIZED_SET})
add_kernels(sanitized_kernels ${SANITIZED_SET})
target_compile_options(sanitized_kernels PRIVATE -O1 -g1 -DREGIONOPS_UNTUNED ${SANITIZERS})
# Tracking scopes through the unrolled kernels more than doubles the time that GCC takes. The fuzzer's clang keeps it.
target_compile_options(sanitized_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-sanitize-address-use-after-scope>)
get_target_property(CORE_SOURCES core SOURCES)
list(TRANSFORM CORE_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(sanitized SHARED ${CPU_BINDINGS} ${CORE_SOURCES})
target_compile_options(sanitized PRIVATE -O1 -g1 ${SANITIZERS})
target_compile_definitions(sanitized PRIVATE ${STABLE_ABI} REGIONOPS_DISPATCH_KEY="CPU" REGIONOPS_NEWEST_SET=${NEWEST_SET})
target_link_options(sanitized PRIVATE ${SANITIZERS})
target_link_libraries(sanitized PRIVATE common sanitized_kernels ${INSTRUCTION_SETS} ${TORCH_CPU})

function(add_libtorch_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE common ${TORCH_CPU} ${TORCH_C10})
  target_link_options(${name} PRIVATE -Wl,-rpath,${TORCH_LIBRARIES})
endfunction()

add_libtorch_program(cpp_example ${PROJECT_SOURCE_DIR}/examples/cpp/roi_align.cpp)

if(REGIONOPS_FUZZ)
  target_compile_definitions(sanitized PRIVATE REGIONOPS_DEFINES_SCHEMAS)
  add_libtorch_program(fuzz fuzz/operators.cpp)
  target_compile_options(fuzz PRIVATE -O1 -fsanitize=fuzzer,address)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer ${SANITIZERS} -Wl,-rpath,${PROJECT_BINARY_DIR})
  target_link_libraries(fuzz PRIVATE -Wl,--no-as-needed sanitized)
endif()

add_custom_target(test_programs DEPENDS cuda_on_host_address cuda_on_host_thread cpp_example)

# Built elsewhere, and listed so that clang-tidy has their flags.
add_library(test_sources OBJECT private_device/device.cpp fuzz/operators.cpp ${PROJECT_SOURCE_DIR}/examples/cpp/roi_align.cpp)
target_link_libraries(test_sources PRIVATE common)
if(REGIONOPS_CUDA)
  set_target_properties(regionops_cuda PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_SOURCE_DIR}/build/keep_resource_report.sh)
  target_sources(test_sources PRIVATE ${PROJECT_SOURCE_DIR}/csrc/cuda/device.cpp)
  target_compile_definitions(test_sources PRIVATE USE_CUDA)
  target_include_directories(test_sources SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
