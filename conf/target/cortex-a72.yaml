name: cortex-a72
