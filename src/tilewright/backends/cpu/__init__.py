"""CPUs: LLVM IR through llvmlite, on a pool of threads."""
