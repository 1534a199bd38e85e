name: x86-avx2
