#!/bin/sh
# Removes from a virtual environment what no running program reads. Bytecode stays: the image's user cannot write it,
# and every build worker would compile the packages anew.
set -eu
"$1/bin/python3" -m pip uninstall --quiet --yes asgiref django sqlparse pip setuptools  # django-ace brings the first three
cd "$("$1/bin/python3" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
rm -rf onnx/backend onnx/test numpy/f2py numpy/distutils numpy/_core/include
find django_ace/static -name '*.js' ! -name ace.js ! -name mode-json.js -delete
find numpy -type d -name tests -prune -exec rm -rf {} +
find . -type f \( -name '*.pyi' -o -name '*.a' -o -name '*.h' -o -name '*.cc' -o -name '*.pxd' \) -delete
# Only these two have large symbol tables. A library that a wheel has patched, as NumPy's BLAS is, may not survive strip.
for library in llvmlite/binding/libllvmlite.so cryptography/hazmat/bindings/_rust.abi3.so; do
    if [ -f "$library" ] && command -v strip >/dev/null; then strip --strip-unneeded "$library"; fi
done
