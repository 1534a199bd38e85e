name: neoverse-n1
