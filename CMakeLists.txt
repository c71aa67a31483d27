cmake_minimum_required(VERSION 3.18)
project(headlong LANGUAGES CXX)

option(HEADLONG_CHECKED "Build with sanitizers and emulated instruction sets, for make test-native")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Bit-identical results need every rounding to be the one that the source spells out.
set(FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)
set(AVX2 -mavx2 -mfma -mf16c)
set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cpp)
# A wheel targets the stable ABI, and leaves all that depends on Python's version to the package nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(BACKEND BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_native NOMINSIZE ${BACKEND} ${SOURCES})
target_compile_options(_native PRIVATE ${FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

file(GLOB SIMD_SOURCES CONFIGURE_DEPENDS csrc/simd/*.cpp)

# Compiles csrc/simd for one instruction set, in a namespace of that name.
function(add_isa name lanes)
  add_library(${name} OBJECT ${SIMD_SOURCES})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE HEADLONG_ISA=${name} HEADLONG_ISA_NAME="${name}"
                                             HEADLONG_LANES=${lanes} HEADLONG_TARGET="simd/targets/${name}.h")
  target_compile_options(${name} PRIVATE ${FLAGS} ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Portable goes first: of an inline function that several objects share, the linker keeps the first copy.
add_isa(portable 4)
if(HEADLONG_CHECKED)
  include(tests/native/checked.cmake)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 8 ${AVX2})
  add_isa(avx512bw 16 ${AVX512})
  add_isa(avx512vnni 16 ${AVX512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon 4 -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION headlong/kernels/cpu)
