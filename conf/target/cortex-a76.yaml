name: cortex-a76
