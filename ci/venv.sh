# Sourced by the scripts beside it. Enters the checkout and activates .venv, which holds the MPICH
# wheel and gpucomm. The build is in place, so tests and their ranks all import the same one.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { echo "$0: $*" >&2; }
pip_install() { python -m pip install --quiet --disable-pip-version-check "$@"; }
export CI_STARTED=${CI_STARTED:-$(date +%s)}  # shared with the scripts that this one calls
step() { printf '\n==== %s (at %d s) ====\n' "$1" $(($(date +%s) - CI_STARTED)); }
has_module() { python -c "import importlib.util as u; exit(u.find_spec('$1') is None)"; }

if [[ ! -x .venv/bin/python || ! -x .venv/bin/pip ]]; then
    say "creating .venv"
    "${PYTHON:-python3}" -m venv --clear .venv
fi
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE  # or each of a thousand ranks compiles the package again
# shellcheck disable=SC2046
export $(python tests/support/environment.py)  # keeps every MPI on the loopback interface

[[ ${CPPFLAGS-} == *GPUCOMM_ASSERTIONS* ]] || export CPPFLAGS="-DGPUCOMM_ASSERTIONS ${CPPFLAGS-}"

build_inputs=$(
    {
        echo "$PWD ${CC-} ${CFLAGS-} ${CPPFLAGS-}"
        find setup.py pyproject.toml include gpucomm -type f \
            ! -path 'gpucomm/*.py' ! -name '*.py[ic]' ! -name '*.so' -exec cksum {} + | sort
    } | cksum
)
if [[ $(cat .venv/built 2>/dev/null) != "$build_inputs" ]] || ! compgen -G 'gpucomm/_base/*.so' >/dev/null
then
    say "building gpucomm, which takes a minute or two"
    pip_install --editable '.[mpich,test]'
    echo "$build_inputs" >.venv/built
fi

# enter_copy NAME: moves into build/NAME, a copy of the checkout for a build with other flags.
enter_copy() {
    local copy=$PWD/build/$1 folders=(gpucomm include tests examples docs ci)
    pip_install Cython 'setuptools>=77'
    mkdir -p "$copy"
    # File times are kept, and so is the copy's build/, which makes the next build incremental.
    (cd "$copy" && rm -rf "${folders[@]}")
    tar -c --format=posix --exclude='*.so' --exclude=__pycache__ --ignore-failed-read \
        "${folders[@]}" build/cython setup.py pyproject.toml README.md CHANGELOG.md LICENSE |
        tar -x -C "$copy"
    cd "$copy"
    export PYTHONPATH=$copy
}
