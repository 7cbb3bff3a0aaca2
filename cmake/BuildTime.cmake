# Most files take longer to read their headers than to compile. These two read them less often.

# pagewarp_precompile_standard_headers(<target>), for its C++ files.
#
# The presets turn this off: clang-tidy cannot read GCC's result, and it would hide a missing include.
function(pagewarp_precompile_standard_headers target)
  foreach(header algorithm array cmath locale optional span sstream stdexcept string vector)
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
  endforeach()
endfunction()

# pagewarp_compile_together(<name> <source>...) adds CUDA files to the core as one translation unit,
# so no two of them may define the same name. CMake has such unity builds for CUDA only from 3.31.
function(pagewarp_compile_together name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"\n")
  string(JOIN "" includes ${ARGN})
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "@includes@" @ONLY)
  target_sources(pagewarp_core PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu")
endfunction()
