# Installs the library, then builds and runs other projects against nothing but that installation.

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)

add_test(NAME package_install
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --config $<CONFIG> --prefix ${prefix})
add_test(NAME package_remove
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${prefix} ${CMAKE_CURRENT_BINARY_DIR}/users)
set_tests_properties(package_install PROPERTIES FIXTURES_SETUP installed LABELS package)
set_tests_properties(package_remove PROPERTIES FIXTURES_CLEANUP installed LABELS package)

# Further arguments are options for the project's configuration.
function(add_package_test program source_dir)
  add_test(NAME package_${program}
    COMMAND ${CMAKE_CTEST_COMMAND}
      --build-and-test ${source_dir} ${CMAKE_CURRENT_BINARY_DIR}/users/${program}
      --build-generator ${CMAKE_GENERATOR}
      --build-makeprogram ${CMAKE_MAKE_PROGRAM}
      --build-options -DCMAKE_PREFIX_PATH=${prefix} ${ARGN}
      --test-command ${program})
  set_tests_properties(package_${program} PROPERTIES FIXTURES_REQUIRED installed LABELS package)
endfunction()

add_package_test(c_attention ${PROJECT_SOURCE_DIR}/examples/c_attention
  "-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Werror")
if(PAGEWARP_CUDA)
  add_package_test(cuda_user ${CMAKE_CURRENT_SOURCE_DIR}/cuda_user
    -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER})
endif()
