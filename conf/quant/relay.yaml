# relay.quantize's scheme, with its own keys and defaults. docs/relay.md explains them.
scheme: relay
qconfig:
  nbit_input: 8
  nbit_weight: 8
  nbit_activation: 32
  dtype_input: int8
  dtype_weight: int8
  dtype_activation: int32
  calibrate_mode: global_scale
  global_scale: 8.0
  weight_scale: power2
  skip_dense_layer: true
  skip_conv_layers: [0]
  do_simulation: false
  round_for_shift: true
  rounding: UPWARD
  debug_enabled_ops: null
  calibrate_chunk_by: -1
  partition_conversions: disabled
