"""From LLVM IR to an object, a flat image and a C header."""
