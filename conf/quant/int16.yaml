weight_bits: 16
activation_bits: 16
