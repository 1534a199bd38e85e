# @package _global_
# Why int8 can be slower than float: no dot instruction, a generic CPU, float tensors between layers.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      target.cpu: null,generic
      target.intrinsic: auto,none
      build.fuse: true,false
