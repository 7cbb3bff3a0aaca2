# Provides GTest::gtest_main: the installed GoogleTest, or else a download.

include(FetchContent)
set(BUILD_GMOCK OFF CACHE BOOL "Build GoogleMock")
set(INSTALL_GTEST OFF CACHE BOOL "Install GoogleTest along with pagewarp")
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG f8d7d77c06936315286eb55f8de22cd23c188571 # v1.14.0
  SYSTEM
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)
