# Installs the shared library, the headers, and what find_package(pagewarp) reads.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pagewarp)

install(TARGETS pagewarp pagewarp_device EXPORT pagewarpTargets)
install(DIRECTORY include/pagewarp TYPE INCLUDE)
install(EXPORT pagewarpTargets NAMESPACE pagewarp:: DESTINATION ${package_dir})

configure_file(cmake/pagewarpConfig.cmake.in pagewarpConfig.cmake @ONLY)
write_basic_package_version_file(pagewarpConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/pagewarpConfig.cmake
  ${PROJECT_BINARY_DIR}/pagewarpConfigVersion.cmake
  cmake/CudaStandard.cmake
  DESTINATION ${package_dir})
