cmake_minimum_required(VERSION 4.4)
project(regionops LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "regionops needs GCC 16 or newer, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}")
endif()

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_SKIP_RPATH ON)  # torch is loaded first.

set(REGIONOPS_TUNE_ONLY "" CACHE STRING "For a quick build: an instruction set. Older ones are slow, and newer ones left out")
if(REGIONOPS_TUNE_ONLY)
  set(CMAKE_UNITY_BUILD ON)  # Parsing headers is most of the time of a small file.
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 5)
  set(CMAKE_CUDA_FLAGS_RELEASE -DNDEBUG)  # Device code is optimised all the same.
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# pip builds in a new environment each time, so these must not be cached. conda keeps them under its prefix.
set(TORCH_HINTS ${TORCH_ROOT} ${TORCH_ROOT}/../../../..)
find_path(TORCH_INCLUDE torch/csrc/stable/library.h HINTS ${TORCH_HINTS} PATH_SUFFIXES include REQUIRED NO_CACHE)
find_library(TORCH_CPU torch_cpu HINTS ${TORCH_HINTS} PATH_SUFFIXES lib REQUIRED NO_CACHE)

add_library(common INTERFACE)
target_include_directories(common INTERFACE csrc)
target_include_directories(common SYSTEM INTERFACE ${TORCH_INCLUDE})
# Contraction would move samples that lie on a boundary. Sums ask for fused multiply-adds by name.
target_compile_options(common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-trapping-math;-Wall;-Wno-psabi>"
  $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-bitwise-instead-of-logical>)  # It is how to avoid a branch.

# Loading a library registers its operators, so it exports nothing, not even the standard library's templates.
file(CONFIGURE OUTPUT exports.map CONTENT "{ local: *; };")
set(NO_EXPORTS LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)

set(STABLE_ABI TORCH_TARGET_VERSION=0x020a000000000000)
file(GLOB OPERATORS CONFIGURE_DEPENDS csrc/ops/*/operators.cpp)
file(GLOB_RECURSE SIMD_SOURCES CONFIGURE_DEPENDS csrc/*.simd.cpp)
file(GLOB CUDA_KERNELS CONFIGURE_DEPENDS csrc/ops/*/*.cu csrc/cuda/channels_last.cu)

add_library(core OBJECT csrc/core/destination.cpp csrc/core/pages.cpp csrc/core/tensor.cpp)
target_compile_definitions(core PUBLIC ${STABLE_ABI})
target_link_libraries(core PRIVATE common)

file(GLOB CPU_BINDINGS csrc/core/library.cpp csrc/cpu/instruction_set.cpp csrc/cpu/parallel.cpp)
list(APPEND CPU_BINDINGS ${OPERATORS})
add_library(regionops SHARED ${CPU_BINDINGS})
target_compile_definitions(regionops PRIVATE REGIONOPS_DISPATCH_KEY="CPU" REGIONOPS_DEFINES_SCHEMAS)
target_link_libraries(regionops PRIVATE common core ${TORCH_CPU})
target_link_options(regionops PRIVATE ${NO_EXPORTS})
install(TARGETS regionops LIBRARY DESTINATION regionops)

set(baseline_CAPABILITY DEFAULT)
set(avx2_CAPABILITY AVX2)
set(avx512_CAPABILITY AVX512)
set(avx2_FLAGS -mavx2 -mfma -mf16c -mbmi -mbmi2)
set(avx512_FLAGS ${avx2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)

function(add_kernels name set)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${SIMD_SOURCES})
  target_link_libraries(${name} PRIVATE common)
  target_compile_options(${name} PRIVATE ${${set}_FLAGS})
  target_precompile_headers(${name} PRIVATE <ATen/cpu/vec/functional.h> <ATen/cpu/vec/vec.h>)
  target_compile_definitions(${name} PRIVATE STANDALONE_TORCH_HEADER REGIONOPS_BACKEND=${set}
    CPU_CAPABILITY=${${set}_CAPABILITY} CPU_CAPABILITY_${${set}_CAPABILITY})
endfunction()

# Of an inline function that several objects hold, the linker keeps the first copy. Linking instruction sets from
# the oldest to the newest therefore never hands a caller code that is newer than its own.
set(INSTRUCTION_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND INSTRUCTION_SETS avx2 avx512)
endif()
foreach(set IN LISTS INSTRUCTION_SETS)
  add_kernels(${set} ${set})
  if(set STREQUAL REGIONOPS_TUNE_ONLY)
    set_target_properties(${set} PROPERTIES UNITY_BUILD OFF)  # It would change what is inlined.
  elseif(REGIONOPS_TUNE_ONLY)
    target_compile_options(${set} PRIVATE -Og -DREGIONOPS_UNTUNED)
  endif()
endforeach()
if(REGIONOPS_TUNE_ONLY)
  string(REGEX MATCH ".*${REGIONOPS_TUNE_ONLY}" INSTRUCTION_SETS "${INSTRUCTION_SETS}")
endif()
list(GET INSTRUCTION_SETS -1 NEWEST_SET)
target_compile_definitions(regionops PRIVATE REGIONOPS_NEWEST_SET=${NEWEST_SET})
target_link_libraries(regionops PRIVATE ${INSTRUCTION_SETS})

# CUDA is a second library, because one that names CUDA's stream function cannot load beside a CPU-only torch.
add_library(cuda_operators OBJECT EXCLUDE_FROM_ALL ${OPERATORS} csrc/cuda/session.cpp)
target_compile_definitions(cuda_operators PRIVATE ${STABLE_ABI} REGIONOPS_CUDA)
target_link_libraries(cuda_operators PRIVATE common)

# Before 13.4, nvcc refuses GCC 16.
function(check_nvcc result path)
  execute_process(COMMAND ${path} --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 13.4)
    message(STATUS "Passing over ${path}: the CUDA kernels need nvcc 13.4 or newer")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(REGIONOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where there is a compiler")
if(REGIONOPS_CUDA)
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin VALIDATOR check_nvcc)
  if(NOT NVCC AND NOT REGIONOPS_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA kernels need nvcc 13.4 or newer, on the PATH or under CUDA_HOME")
  endif()
  set(REGIONOPS_CUDA ${NVCC})
endif()
if(REGIONOPS_CUDA)
  # Machine code for every family, as a driver that is older than nvcc can run that but cannot compile its PTX.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 120)
  endif()
  set(CMAKE_CUDA_COMPILER ${NVCC} CACHE FILEPATH "")
  enable_language(CUDA)
  add_library(regionops_cuda SHARED ${CUDA_KERNELS} csrc/cuda/stream.cu csrc/cuda/device.cpp csrc/core/library.cpp)
  set_target_properties(regionops_cuda PROPERTIES CUDA_STANDARD 23 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(regionops_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(regionops_cuda PRIVATE REGIONOPS_CUDA REGIONOPS_DISPATCH_KEY="CUDA" USE_CUDA)
  target_compile_options(regionops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
  target_link_libraries(regionops_cuda PRIVATE common core cuda_operators ${TORCH_CPU})
  # The stream function is in libtorch_cuda.so. A stub of that name lets a CPU-only torch build this too.
  file(CONFIGURE OUTPUT stub.cpp CONTENT "")
  add_library(torch_cuda SHARED ${PROJECT_BINARY_DIR}/stub.cpp)
  target_link_libraries(regionops_cuda PRIVATE -Wl,--no-as-needed torch_cuda -Wl,--as-needed)
  target_link_options(regionops_cuda PRIVATE ${NO_EXPORTS})
  install(TARGETS regionops_cuda LIBRARY DESTINATION regionops)
endif()

if(REGIONOPS_TESTS)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()
