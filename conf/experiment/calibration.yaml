# @package _global_
# Does the choice of clipping matter, at 8 and at 4 bits?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant.activation_bits: 8,4
      quant.calibration: minmax,percentile,kl,mse
