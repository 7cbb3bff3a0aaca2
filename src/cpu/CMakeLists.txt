target_sources(pagewarp_core PRIVATE forward.cpp instruction_set.cpp)

# Neither of the first two flags reorders a sum or drops NaN and infinity: one fuses multiply-adds,
# and the other lets loops that select between floats be vectorised. The ABI warning is about wide
# vectors passed by value, which never leave this file.
set_property(SOURCE forward.cpp TARGET_DIRECTORY pagewarp_core PROPERTY COMPILE_OPTIONS
  -ffp-contract=fast -fno-trapping-math -Wno-psabi)
