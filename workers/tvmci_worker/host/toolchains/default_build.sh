#!/bin/sh
# Builds a checkout's wheels, for a git: toolchain that names no `build` of its own.
# It suits apache/tvm and its forks, and any other repository with a pyproject.toml.
set -eu

wheel() {
    SKBUILD_BUILD_DIR=$TVMCI_BUILD_CACHE/$2 uv build --wheel --no-build-isolation --no-create-gitignore \
        --python "$TVMCI_PYTHON" --out-dir "$TVMCI_WHEELS" "$1"
}

export CCACHE_DIR="${CCACHE_DIR:-$TVMCI_BUILD_CACHE/ccache}"
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

if [ -f 3rdparty/tvm-ffi/pyproject.toml ]; then
    # TVM is compiled against this revision of its FFI, and no release is sure to match it.
    wheel 3rdparty/tvm-ffi tvm-ffi

    case ${CMAKE_ARGS:-} in
    *USE_LLVM*) ;;
    *)
        for name in llvm-config $(seq -f llvm-config-%g 30 -1 15); do
            if llvm=$(command -v "$name") && [ "$("$llvm" --version | cut -d. -f1)" -ge 15 ]; then break; fi
            llvm=
        done
        [ -n "$llvm" ] || { echo "TVM needs LLVM 15 or later: install llvm-dev, or set USE_LLVM in CMAKE_ARGS"; exit 1; }
        export CMAKE_ARGS="-DUSE_LLVM=$llvm ${CMAKE_ARGS:-}"
        ;;
    esac

    # The prebuilt Z3 that TVM picks up fails to link against a libstdc++ from before GCC 14.
    grep -q __cxa_call_terminate "$(${CXX:-c++} -print-file-name=libstdc++.so)" ||
        export CMAKE_ARGS="-DUSE_Z3=OFF ${CMAKE_ARGS:-}"
fi
wheel . tvm
