# With the toolchain of scripts/install-toolchain, links for glibc 2.28 and the libstdc++ of its time.
#
# An old shared libstdc++ comes first, and only what it lacks comes from the static one. A whole
# static copy would keep its own record of the exceptions in flight, and ours cross into torch.
# Nor can we bring a newer shared one: torch has loaded the system's by then.

# clang's configuration file would add the toolchain's own folder to the run-time path.
add_link_options(--no-default-config "--sysroot=${LLVM_PREFIX}/x86_64-conda-linux-gnu/sysroot"
  "-L${LLVM_PREFIX}/oldest/lib" LINKER:--exclude-libs,ALL LINKER:--gc-sections)
# Both precede libtorch, which exports parts of libstdc++ in some builds and not in others.
link_libraries("-lstdc++ -l:libstdc++.a")
set(ZLIB_LIBRARY "${LLVM_PREFIX}/lib/libz.a")
set(ZSTD_LIBRARY "${LLVM_PREFIX}/lib/libzstd.a")
# Debian's own Python keeps one of its headers there, outside the sysroot.
set(PORTABLE_PYTHON_OPTIONS -idirafter/usr/include)
