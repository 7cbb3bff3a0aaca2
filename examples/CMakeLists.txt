# c_attention/ is a project of its own, built against an installed pagewarp.

add_executable(paged_projection paged_projection.cu)
pagewarp_target_defaults(paged_projection)
target_link_libraries(paged_projection PRIVATE pagewarp::device)

add_test(NAME paged_projection COMMAND paged_projection)
set_tests_properties(paged_projection PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 60)
