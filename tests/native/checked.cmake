# Makes _native a checked copy: under AddressSanitizer and UBSan, and with every instruction set. It needs a processor
# with AVX2, on which the headers in avx512/ and neon/ emulate the others through SIMDe.
find_path(SIMDE simde/arm/neon.h)
if(NOT SIMDE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  message(FATAL_ERROR "The checked build needs x86-64 and SIMDe: Debian's libsimde-dev, or conda-forge's simde")
endif()

add_isa(avx2 8 ${AVX2})
add_isa(avx512bw 16 ${AVX2} -Wno-psabi)
add_isa(avx512vnni 16 ${AVX2} -Wno-psabi -DEMULATE_VNNI)
add_isa(neon 4 ${AVX2})
target_include_directories(avx512bw SYSTEM PRIVATE tests/native/avx512 ${SIMDE})
target_include_directories(avx512vnni SYSTEM PRIVATE tests/native/avx512 ${SIMDE})
target_include_directories(neon SYSTEM PRIVATE tests/native/neon ${SIMDE})

set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
foreach(target _native portable avx2 avx512bw avx512vnni neon)
  target_compile_definitions(${target} PRIVATE HEADLONG_CHECKED _GLIBCXX_ASSERTIONS)
  target_compile_options(${target} PRIVATE ${SANITIZERS} -Og -g1)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endforeach()
target_link_options(_native PRIVATE ${SANITIZERS})
