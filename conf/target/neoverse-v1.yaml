name: neoverse-v1
