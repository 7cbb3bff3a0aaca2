# pagewarp_target_defaults(<target>): how every target of this project compiles, C++ and CUDA.
function(pagewarp_target_defaults target)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    VISIBILITY_INLINES_HIDDEN ON
    CXX_VISIBILITY_PRESET hidden
    CXX_STANDARD 20
    CXX_EXTENSIONS OFF
    CXX_SCAN_FOR_MODULES OFF
    CUDA_VISIBILITY_PRESET hidden
    CUDA_STANDARD 20
    CUDA_ARCHITECTURES OFF
    CUDA_RUNTIME_LIBRARY Static)

  set(cxx_flags "")
  # wgmma and setmaxnreg exist on sm_90a alone, so PTX for later GPUs would be dead weight.
  set(cuda_flags -gencode=arch=compute_90a,code=sm_90a)

  if(PAGEWARP_STRICT)
    list(APPEND cxx_flags -Wall -Wextra -Wshadow -Werror)
    list(APPEND cuda_flags --Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Wshadow,-Werror)
    # The kernels are fitted to the registers under 13.0. An older ptxas spills a word in one of
    # them, which should not stop `make demo`.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
      list(APPEND cuda_flags -Xptxas=--warn-on-spills)
    endif()
    set(launcher sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/refuse_slow_kernels.sh)
    list(APPEND launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
    set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
  endif()

  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endfunction()
